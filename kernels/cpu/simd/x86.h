// What AVX2 and AVX-512 share.
#pragma once

#include <immintrin.h>

#include "kernels/cpu/simd/types.h"

namespace acl {

// take_lanes(kept, source, lanes) is source[lanes[i]] in each lane i, or kept[i] if that is
// negative.

ACL_INLINE Vector<std::int8_t, 16> take_lanes(Vector<std::int8_t, 16> kept,
                                              Vector<std::int8_t, 16> source,
                                              Vector<std::int8_t, 16> lanes) {
  const __m128i taken = _mm_shuffle_epi8(__m128i(source), __m128i(lanes));
  return Vector<std::int8_t, 16>(_mm_blendv_epi8(taken, __m128i(kept), __m128i(lanes)));
}

ACL_INLINE Vector<std::int32_t, 32> take_lanes(Vector<std::int32_t, 32> kept,
                                               Vector<std::int32_t, 32> source,
                                               Vector<std::int32_t, 32> lanes) {
  const __m256 taken = _mm256_permutevar8x32_ps(__m256(source), __m256i(lanes));
  return Vector<std::int32_t, 32>(_mm256_blendv_ps(taken, __m256(kept), __m256(lanes)));
}

}  // namespace acl
