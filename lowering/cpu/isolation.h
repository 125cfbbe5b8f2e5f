// XLA packs many buffers into one allocation, where AddressSanitizer cannot see one of them being
// overrun. In `make sanitize`'s build, a kernel therefore works on copies of exactly their size.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <new>
#include <vector>

#include "kernels/cpu/base/abi.h"

namespace acl {

template <bool kIsolates = kSanitized>
struct Isolation {
  void* input(void* data, std::size_t) { return data; }
  void* result(void* data, std::size_t) { return data; }
};

template <>
class Isolation<true> {
 public:
  void* input(void* data, std::size_t bytes) { return copy_of(data, bytes).data; }

  void* result(void* data, std::size_t bytes) {
    Copy& copy = copy_of(data, bytes);
    copy.is_result = true;
    return copy.data;
  }

  ~Isolation() {
    for (const Copy& copy : copies_) {
      if (copy.is_result) {
        std::memcpy(copy.original, copy.data, copy.bytes);
      } else if (std::memcmp(copy.original, copy.data, copy.bytes) != 0) {
        std::fputs("acl_jax: a kernel wrote to one of its inputs\n", stderr);
        std::abort();
      }
      operator delete(copy.data, kAlignment);
    }
  }

 private:
  static constexpr std::align_val_t kAlignment{64};

  struct Copy {
    void *original, *data;
    std::size_t bytes;
    bool is_result;
  };

  Copy& copy_of(void* original, std::size_t bytes) {
    for (Copy& copy : copies_) {
      if (copy.original == original && copy.bytes == bytes) return copy;  // written in place
    }
    void* data = operator new(bytes, kAlignment);
    if (bytes) std::memcpy(data, original, bytes);
    return copies_.emplace_back(Copy{original, data, bytes, false});
  }

  std::vector<Copy> copies_;
};

}  // namespace acl
