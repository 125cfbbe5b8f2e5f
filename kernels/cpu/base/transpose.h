// Transposes matrices through square register blocks.
#pragma once

#include "kernels/cpu/base/kernel.h"
#include "kernels/cpu/simd/vector.h"

namespace acl {

// The widest vector of T whose square block is no more than sixteen registers.
template <class T>
using BlockRow = Vector<T, std::min<int>(kVectorBytes, 16 * sizeof(T))>;

// target[x * target_stride + y] = source[y * source_stride + x] for `rows` y and `columns` x.
template <class T>
void transpose_matrix(T* target, Index target_stride, const T* source, Index source_stride,
                      Index rows, Index columns) {
  ACL_ASSERT(rows >= 0 && columns >= 0 && (columns <= 1 || rows <= target_stride));
  using V = BlockRow<T>;
  constexpr int kSide = kLanesOf<V>;
  for (Index y = 0; y < rows; y += kSide) {
    for (Index x = 0; x < columns; x += kSide) {
      const T* from = source + y * source_stride + x;
      T* to = target + x * target_stride + y;
      V block[kSide];
      if (y + kSide <= rows && x + kSide <= columns) {
        ACL_UNROLL
        for (int i = 0; i < kSide; ++i) block[i] = load<V>(from + i * source_stride);
        transpose(block);
        ACL_UNROLL
        for (int i = 0; i < kSide; ++i) store(to + i * target_stride, block[i]);
        continue;
      }
      for (int i = 0; i < kSide; ++i) {
        block[i] = y + i < rows ? load_first<V>(from + i * source_stride, columns - x) : V{};
      }
      transpose(block);
      for (int i = 0; i < kSide && x + i < columns; ++i) {
        store_first(to + i * target_stride, block[i], rows - y);
      }
    }
  }
}

// The same, a few of the target's rows at a time, so that they are written nearly in order. It
// suits short rows, such as the 49 bins of a pooled region, that square blocks fit badly.
template <class T>
void transpose_in_order(T* target, Index target_stride, const T* source, Index source_stride,
                        Index rows, Index columns) {
  constexpr Index kSide = kLanesOf<BlockRow<T>>;
  Index x = 0;
#if defined(__AVX2__)
  if constexpr (std::is_same_v<T, float>) {
    for (; rows >= 8 && x + 4 <= columns; x += 4) {
      float* to = target + x * target_stride;
      Index y = 0;
      for (; y + 8 <= rows; y += 8) {
        transpose_8x4(to + y, target_stride, source + y * source_stride + x, source_stride);
      }
      if (y + 1 == rows) {
        for (Index i = 0; i < 4; ++i) to[i * target_stride + y] = source[y * source_stride + x + i];
      } else if (y < rows) {
        y = rows - 8;
        transpose_8x4(to + y, target_stride, source + y * source_stride + x, source_stride);
      }
    }
  }
#endif
  for (; x < columns; x += kSide) {
    transpose_matrix(target + x * target_stride, target_stride, source + x, source_stride, rows,
                     std::min(kSide, columns - x));
  }
}

}  // namespace acl
