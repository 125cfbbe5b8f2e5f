// A few registers as a table.
#pragma once

#include "kernels/cpu/simd/vector.h"

namespace acl {

#if defined(__AVX2__)
// Lane i is entry `places[i]` of the vectors [kFirst, kSize), which are numbered from zero.
template <int kFirst = 0, int kSize>
ACL_INLINE Ints look_up(const Ints (&table)[kSize], Ints places) {
#if defined(__AVX512F__)
  constexpr int kNext = kFirst + 2;
  const Ints found = Ints(_mm512_permutex2var_epi32(__m512i(table[kFirst]), __m512i(places),
                                                    __m512i(table[kFirst + (kNext <= kSize)])));
#else
  constexpr int kNext = kFirst + 1;
  const Ints found = Ints(_mm256_permutevar8x32_epi32(__m256i(table[kFirst]), __m256i(places)));
#endif
  if constexpr (kNext < kSize) {
    return places > kNext * kLanes - 1 ? look_up<kNext>(table, places) : found;
  } else {
    return found;
  }
}
#endif

}  // namespace acl
