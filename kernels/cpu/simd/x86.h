// What AVX2 and AVX-512 share.
#pragma once

#include <immintrin.h>

#include "kernels/cpu/base/abi.h"
#include "kernels/cpu/simd/types.h"

namespace acl {

// AddressSanitizer does not see masked loads and stores, so it is shown both of their ends.
ACL_INLINE void show_access(const void* start, int bytes) {
  const volatile char* first = static_cast<const volatile char*>(start);
  if (kSanitized && bytes > 0) static_cast<void>(first[0] + first[bytes - 1]);
}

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

// Transposes eight rows of four floats. The loads do the part that would have to cross lanes.
ACL_INLINE void transpose_8x4(float* target, std::int64_t target_stride, const float* source,
                              std::int64_t source_stride) {
  __m256 rows[4];
  ACL_UNROLL
  for (int i = 0; i < 4; ++i) {
    rows[i] = _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(source + i * source_stride)),
                                   _mm_loadu_ps(source + (i + 4) * source_stride), 1);
  }
  const __m256 a = _mm256_unpacklo_ps(rows[0], rows[1]), b = _mm256_unpacklo_ps(rows[2], rows[3]);
  const __m256 c = _mm256_unpackhi_ps(rows[0], rows[1]), d = _mm256_unpackhi_ps(rows[2], rows[3]);
  _mm256_storeu_ps(target, _mm256_shuffle_ps(a, b, 0x44));
  _mm256_storeu_ps(target + target_stride, _mm256_shuffle_ps(a, b, 0xee));
  _mm256_storeu_ps(target + 2 * target_stride, _mm256_shuffle_ps(c, d, 0x44));
  _mm256_storeu_ps(target + 3 * target_stride, _mm256_shuffle_ps(c, d, 0xee));
}

}  // namespace acl
