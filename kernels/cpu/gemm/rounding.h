// Rounds two vectors of floats into one of bfloat16s, on a processor that has a matrix unit.
#pragma once

#include "kernels/cpu/gemm/amx.h"
#include "kernels/cpu/simd/bfloat16.h"

namespace acl {

using Halves = Vector<Bfloat16, kVectorBytes>;

template <bool kInterleaves, std::size_t... kLane>
ACL_INLINE Halves shuffle_halves(Halves a, Halves b, std::index_sequence<kLane...>) {
#define ACL_LANES (kInterleaves ? kLane / 2 + kLane % 2 * kLanes : 2 * kLane + 1)...
#if defined(__clang__)
  return __builtin_shufflevector(a, b, ACL_LANES);
#else
  return __builtin_shuffle(a, b, Halves{ACL_LANES});
#endif
#undef ACL_LANES
}

constexpr auto kHalfLanes = std::make_index_sequence<2 * kLanes>();

// The lanes of `a` and then those of `b`, rounded with ties to even.
ACL_INLINE Halves round_both([[maybe_unused]] MatrixUnit unit, Floats a, Floats b) {
#if defined(ACL_HAS_AMX)
  if (unit != kModelOfAmx) {
    Halves both;
    asm volatile("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(a), "v"(b));
    return both;
  }
#endif
  return shuffle_halves<false>(Halves(rounded_bits(a)), Halves(rounded_bits(b)), kHalfLanes);
}

}  // namespace acl
