// Floats that lie in memory as float32 or as bfloat16; backends/cpu/temporaries.py chooses.
#pragma once

#include "kernels/cpu/base/kernel.h"
#include "kernels/cpu/simd/integer.h"

namespace acl {

using Bfloat16 = std::uint16_t;

template <class V>
using Bfloat16sLike = Vector<Bfloat16, sizeof(V) / 2>;

template <class V>
using BitsOf = Vector<std::uint32_t, sizeof(V)>;

constexpr Index float_bytes(DType type) { return type == kBfloat16 ? 2 : 4; }

template <class V>
ACL_INLINE V widened(Bfloat16sLike<V> x) {
#if defined(ACL_ISA_avx512)  // GCC would convert it in two halves
  if constexpr (sizeof(V) == 64) return V(Words(_mm512_maskz_cvtepu16_epi32(-1, __m256i(x))) << 16);
#endif
  return V(__builtin_convertvector(x, BitsOf<V>) << 16);
}

// The upper half of each lane is its bfloat16, with ties to even.
template <class V>
ACL_INLINE BitsOf<V> rounded_bits(V x) {
  const auto bits = BitsOf<V>(x);
  return x == x ? bits + 0x7FFF + (bits >> 16 & 1) : bits | 0x400000;
}

template <class V>
ACL_INLINE Bfloat16sLike<V> upper_halves(V x) {
  return __builtin_convertvector(BitsOf<V>(x) >> 16, Bfloat16sLike<V>);
}

// 2^x for x <= 0, within 1e-4, which is a fortieth of bfloat16's last place.
ACL_INLINE Floats coarse_exp2(Floats x) {
  constexpr float kRounder = 3 << 22;  // adding it leaves the nearest integer in the low bits
  const Floats shifted = x + (kRounder + 127), rest = x - (shifted - (kRounder + 127));
  const Floats series = polynomial(rest, 1, 0.69328296f, 0.24221f, 0.0550076f);
  return x < -126 ? Floats{} : series * Floats(Words(shifted) << 23);
}

constexpr float kLog2E = 1.44269504f;

// As `load_first` and `store_first`, at element `index` of an array of that type.
ACL_INLINE Floats load_floats(DType type, const void* data, Index index, Index lanes) {
  if (type != kBfloat16) return load_first<Floats>(static_cast<const float*>(data) + index, lanes);
  return widened<Floats>(
      load_first<Bfloat16sLike<Floats>>(static_cast<const Bfloat16*>(data) + index, lanes));
}

ACL_INLINE void store_floats(DType type, void* data, Index index, Floats x, Index lanes) {
  if (type != kBfloat16) return store_first(static_cast<float*>(data) + index, x, lanes);
  store_first(static_cast<Bfloat16*>(data) + index, upper_halves(rounded_bits(x)), lanes);
}

}  // namespace acl
