// Reads a GPU plan's words, and turns whatever goes wrong while running it into an error for XLA.
#pragma once

#include <new>
#include <string>

#include "kernels/cpu/base/abi.h"
#include "xla/ffi/api/ffi.h"

namespace acl {

namespace ffi = xla::ffi;

using Words = ffi::Span<const Index>;

struct Failure {
  ffi::ErrorCode code;
  std::string message;
};

[[noreturn]] inline void refuse(std::string cause) {
  throw Failure{ffi::ErrorCode::kFailedPrecondition, std::move(cause)};
}

inline void require_intact(bool condition) {
  if (!condition) refuse("the plan is damaged, or is from another build of acl_jax");
}

template <class Work>
ffi::Error reporting(Work work) {
  try {
    work();
    return ffi::Error::Success();
  } catch (const Failure& failure) {
    return ffi::Error(failure.code, "acl_jax: " + failure.message);
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "acl_jax: the host is out of memory");
  }
}

class PlanReader {
 public:
  explicit PlanReader(Words words) : next_(words.begin()), end_(words.end()) {}

  const Index* words(Index count) {
    require_intact(count >= 0 && count <= end_ - next_);
    return (next_ += count) - count;
  }
  Index word() { return *words(1); }

  // A count, and that many words.
  Words list() {
    const Index count = word();
    return Words(words(count), count);
  }

 private:
  const Index *next_, *end_;
};

// The item that a plan names by its number.
template <class Items>
auto& numbered(Items& items, Index number) {
  require_intact(number >= 0 && number < Index(items.size()));
  return items[number];
}

}  // namespace acl
