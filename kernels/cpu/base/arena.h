// Hands out aligned pieces of a thread's scratch memory. With a null base it only adds up sizes.
#pragma once

#include "kernels/cpu/base/kernel.h"

namespace acl {

class Arena {
 public:
  explicit Arena(void* base) : base_(reinterpret_cast<std::uintptr_t>(base)) {}

  template <class T>
  T* take(Index count) {
    T* piece = reinterpret_cast<T*>(base_ + used_);
    used_ += round_up(count * sizeof(T), 64);
    return piece;
  }

  Index used() const { return used_; }

 private:
  std::uintptr_t base_;
  Index used_ = 0;
};

}  // namespace acl
