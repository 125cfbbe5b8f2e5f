// AVX-512 F, BW, DQ and VL. Later extensions are written as assembly, so that the compiler cannot
// use them anywhere else; a plan asks for them only on a CPU that has them.
#pragma once

#include "kernels/cpu/simd/x86.h"

namespace acl {

constexpr int kVectorBytes = 64;
constexpr int kVectorRegisters = 32;
using Floats = Vector<float, kVectorBytes>;

ACL_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

template <class V>
ACL_INLINE V load_bytes(const void* source, int bytes) {
  show_access(source, bytes);
  const __mmask64 mask = _bzhi_u64(~0ull, bytes);
  if constexpr (sizeof(V) == 64) {
    return V(_mm512_maskz_loadu_epi8(mask, source));
  } else if constexpr (sizeof(V) == 32) {
    return V(_mm256_maskz_loadu_epi8(mask, source));
  } else {
    return V(_mm_maskz_loadu_epi8(mask, source));
  }
}

// Bit i is set if a[i] > b[i].
ACL_INLINE unsigned greater_lanes(Floats a, Floats b) {
  return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ);
}

template <class V>
ACL_INLINE void store_bytes(void* target, V value, int bytes) {
  show_access(target, bytes);
  const __mmask64 mask = _bzhi_u64(~0ull, bytes);
  if constexpr (sizeof(V) == 64) {
    _mm512_mask_storeu_epi8(target, mask, __m512i(value));
  } else if constexpr (sizeof(V) == 32) {
    _mm256_mask_storeu_epi8(target, mask, __m256i(value));
  } else {
    _mm_mask_storeu_epi8(target, mask, __m128i(value));
  }
}

ACL_INLINE Vector<std::int32_t, 64> take_lanes(Vector<std::int32_t, 64> kept,
                                               Vector<std::int32_t, 64> source,
                                               Vector<std::int32_t, 64> lanes) {
  const __mmask16 taken = _mm512_cmpge_epi32_mask(__m512i(lanes), __m512i{});
  return Vector<std::int32_t, 64>(
      _mm512_mask_permutexvar_epi32(__m512i(kept), taken, __m512i(lanes), __m512i(source)));
}

// Needs VBMI.
ACL_INLINE Vector<std::int8_t, 64> take_lanes(Vector<std::int8_t, 64> kept,
                                              Vector<std::int8_t, 64> source,
                                              Vector<std::int8_t, 64> lanes) {
  const __mmask64 taken = _mm512_cmpge_epi8_mask(__m512i(lanes), __m512i{});
  asm("vpermb %2, %1, %0%{%3%}" : "+v"(kept) : "v"(lanes), "v"(source), "Yk"(taken));
  return kept;
}

}  // namespace acl
