// A few registers as a table.
#pragma once

#include "kernels/cpu/simd/vector.h"

namespace acl {

#if defined(__AVX2__)
constexpr int kMostTableVectors = 9;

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
#elif defined(ACL_ISA_neon)
constexpr int kMostTableVectors = 4;

template <int kSize>
ACL_INLINE Ints look_up(const Ints (&table)[kSize], Ints places) {
  const uint8x16_t bytes = uint8x16_t(uint32x4_t(places) * 0x04040404 + 0x03020100);
  const auto row = [&](int i) ACL_LAMBDA { return uint8x16_t(table[i]); };
  if constexpr (kSize == 1) {
    return Ints(vqtbl1q_u8(row(0), bytes));
  } else if constexpr (kSize == 2) {
    return Ints(vqtbl2q_u8((uint8x16x2_t{{row(0), row(1)}}), bytes));
  } else if constexpr (kSize == 3) {
    return Ints(vqtbl3q_u8((uint8x16x3_t{{row(0), row(1), row(2)}}), bytes));
  } else {
    return Ints(vqtbl4q_u8((uint8x16x4_t{{row(0), row(1), row(2), row(3)}}), bytes));
  }
}
#else
constexpr int kMostTableVectors = 0;
#endif

// Gives lane i the value of lane `places[i]`. If kIsNear, those two lie in the same 16 bytes, and a
// shuffle of bytes does it; on x86 that is the faster instruction. Vectors of 16 bytes are near.
template <bool kIsNear>
class LanePicker {
 public:
  LanePicker() = default;
  explicit LanePicker(Ints places)
      : places_(kIsNear ? (places & 3) * kByteStep + 0x03020100 : places) {}

  ACL_INLINE void move_one_lane_up() { places_ += kIsNear ? kByteStep : 1; }

  ACL_INLINE Floats operator()(Floats values) const {
#if defined(__AVX512F__)
    if constexpr (kIsNear) return Floats(_mm512_shuffle_epi8(__m512i(values), __m512i(places_)));
    return _mm512_maskz_permutexvar_ps(-1, __m512i(places_), values);
#elif defined(__AVX2__)
    if constexpr (kIsNear) return Floats(_mm256_shuffle_epi8(__m256i(values), __m256i(places_)));
    return _mm256_permutevar8x32_ps(values, __m256i(places_));
#elif defined(ACL_ISA_neon)
    return Floats(vqtbl1q_u8(uint8x16_t(values), uint8x16_t(places_)));
#else
    Floats picked = {};
    for (int i = 0; i < kLanes; ++i) picked[i] = values[places_[i] >> 2 & 3];
    return picked;
#endif
  }

 private:
  static constexpr int kByteStep = 0x04040404;
  Ints places_;
};

}  // namespace acl
