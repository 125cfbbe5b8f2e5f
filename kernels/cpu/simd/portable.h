// Sixteen-byte vectors with no intrinsics: SSE2 on x86-64, and whatever the compiler has elsewhere.
#pragma once

#include "kernels/cpu/simd/types.h"

namespace acl {

constexpr int kVectorBytes = 16;
constexpr int kVectorRegisters = 16;
using Floats = Vector<float, kVectorBytes>;

ACL_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

template <class V>
ACL_INLINE V load_bytes(const void* source, int bytes) {
  return load_by_copy<V>(source, bytes);
}

// Bit i is set if a[i] > b[i].
ACL_INLINE unsigned greater_lanes(Floats a, Floats b) {
  unsigned lanes = 0;
  for (int i = 0; i < kLanesOf<Floats>; ++i) lanes |= unsigned(a[i] > b[i]) << i;
  return lanes;
}

template <class V>
ACL_INLINE void store_bytes(void* target, V value, int bytes) {
  std::memcpy(target, &value, bytes);
}

}  // namespace acl
