// AVX2 with FMA.
#pragma once

#include "kernels/cpu/simd/x86.h"

namespace acl {

constexpr int kVectorBytes = 32;
constexpr int kVectorRegisters = 16;
using Floats = Vector<float, kVectorBytes>;

ACL_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

ACL_INLINE __m256i word_mask(int bytes) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(bytes),
                            _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
}

template <class V>
ACL_INLINE V load_bytes(const void* source, int bytes) {
  if constexpr (sizeof(V) == 32 && sizeof(LaneOf<V>) >= 4) {
    show_access(source, bytes);
    return V(_mm256_maskload_ps(static_cast<const float*>(source), word_mask(bytes)));
  } else {
    return load_by_copy<V>(source, bytes);
  }
}

// Bit i is set if a[i] > b[i].
ACL_INLINE unsigned greater_lanes(Floats a, Floats b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ));
}

// In pieces, because AMD's masked stores are microcoded.
template <class V>
ACL_INLINE void store_bytes(void* target, V value, int bytes) {
  char* to = static_cast<char*>(target);
  const char* from = reinterpret_cast<const char*>(&value);
  ACL_UNROLL
  for (int piece = sizeof(V); piece >= int(sizeof(LaneOf<V>)); piece /= 2) {
    if (bytes & piece) {
      std::memcpy(to, from, piece);
      to += piece, from += piece;
    }
  }
}

}  // namespace acl
