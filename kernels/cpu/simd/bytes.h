// Moves between bytes in memory and 32-bit lanes. Compilers make poor code of these conversions.
#pragma once

#include <limits>

#include "kernels/cpu/simd/vector.h"

namespace acl {

// Each byte in a lane of its own, extended by its sign or with zeros.
template <class V>
ACL_INLINE Vector<std::int32_t, 4 * sizeof(V)> widen_bytes(V bytes) {
#if defined(ACL_ISA_neon)
  if constexpr (sizeof(V) == kLanes) {
    const uint32x2_t word = vdup_n_u32(load<std::uint32_t>(&bytes));
    const int16x8_t shorts = std::is_signed_v<LaneOf<V>> ? vmovl_s8(int8x8_t(word))
                                                         : int16x8_t(vmovl_u8(uint8x8_t(word)));
    return vmovl_s16(vget_low_s16(shorts));
  }
#endif
  Vector<std::int32_t, 4 * sizeof(V)> wide;
  ACL_UNROLL
  for (int i = 0; i < kLanesOf<V>; ++i) wide[i] = bytes[i];
  return wide;
}

// The low byte of each lane.
template <class T, class V>
ACL_INLINE Vector<T, kLanesOf<V>> low_bytes(V wide) {
#if defined(ACL_ISA_neon)
  if constexpr (kLanesOf<V> == kLanes) {
    const int8x16_t halves = vuzp1q_s8(int8x16_t(wide), int8x16_t(wide));
    return Vector<T, kLanes>(Ints(vuzp1q_s8(halves, halves))[0]);
  }
#endif
  return __builtin_convertvector(wide, Vector<T, kLanesOf<V>>);
}

// One byte for each lane of V, extended by its sign or with zeros.
template <class V, class T>
ACL_INLINE V load_widened(const T* source) {
  static_assert(sizeof(T) == 1 && sizeof(LaneOf<V>) == 4);
#if defined(__AVX2__)
  constexpr bool kSigned = std::is_signed_v<T>;
  if constexpr (sizeof(V) == 16) {
    const __m128i bytes = _mm_cvtsi32_si128(load<int>(source));
    return V(kSigned ? _mm_cvtepi8_epi32(bytes) : _mm_cvtepu8_epi32(bytes));
  } else if constexpr (sizeof(V) == 32) {
    const __m128i bytes = _mm_cvtsi64_si128(load<long long>(source));
    return V(kSigned ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
  } else {
#if defined(__AVX512F__)
    const __m128i bytes = load<__m128i>(source);
    return V(kSigned ? _mm512_maskz_cvtepi8_epi32(-1, bytes)
                     : _mm512_maskz_cvtepu8_epi32(-1, bytes));
#endif
  }
#elif defined(ACL_ISA_neon)
  return widen_bytes(load<Vector<T, kLanes>>(source));
#else
  return __builtin_convertvector(load<Vector<T, kLanesOf<V>>>(source), V);
#endif
}

// Stores the first `count` lanes as bytes, saturating.
template <class T>
ACL_INLINE void store_narrowed(T* target, Ints value, std::int64_t count) {
  static_assert(sizeof(T) == 1);
  using Bytes = Vector<T, 16>;
#if defined(__AVX512F__)
  if constexpr (!std::is_signed_v<T>) value = value < 0 ? 0 : value;
  const Bytes bytes = Bytes(std::is_signed_v<T> ? _mm512_maskz_cvtsepi32_epi8(-1, __m512i(value))
                                                : _mm512_maskz_cvtusepi32_epi8(-1, __m512i(value)));
#elif defined(__AVX2__)
  const __m128i words = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(value)),
                                        _mm256_extracti128_si256(__m256i(value), 1));
  const Bytes bytes =
      Bytes(std::is_signed_v<T> ? _mm_packs_epi16(words, words) : _mm_packus_epi16(words, words));
#elif defined(ACL_ISA_neon)
  const int16x8_t shorts = vcombine_s16(vqmovn_s32(value), int16x4_t{});
  const int8x8_t low = std::is_signed_v<T> ? vqmovn_s16(shorts) : int8x8_t(vqmovun_s16(shorts));
  const Bytes bytes = Bytes(vcombine_s8(low, int8x8_t{}));
#else
  constexpr int kLow = std::numeric_limits<T>::min(), kHigh = std::numeric_limits<T>::max();
  Bytes bytes = {};
  for (int i = 0; i < kLanes; ++i) {
    bytes[i] = value[i] < kLow ? kLow : value[i] > kHigh ? kHigh : value[i];
  }
#endif
  if (count >= kLanes) {
    std::memcpy(target, &bytes, kLanes);
  } else {
    store_bytes(target, bytes, count);
  }
}

}  // namespace acl
