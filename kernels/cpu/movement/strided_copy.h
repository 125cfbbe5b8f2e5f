// Copies and fills many small pieces of memory. The choice of how to move a piece is made once,
// outside the loop, which is what a call to memcpy for each piece cannot do.
#pragma once

#include "kernels/cpu/base/kernel.h"
#include "kernels/cpu/simd/vector.h"

namespace acl {

// Sixteen bytes of repeated elements, widened to the largest piece that is stored at once.
struct FillPattern {
  alignas(64) Byte bytes[64];

  explicit FillPattern(const Byte (&pattern)[16]) {
    for (int i = 0; i < 64; i += 16) std::memcpy(bytes + i, pattern, 16);
  }
};

// Moves `count` pieces of `bytes` each. With kFills the source is a FillPattern's bytes.
template <bool kFills>
class PieceMover {
 public:
  static void move(Byte* dst, Index dst_step, const Byte* src, Index src_step, Index count,
                   Index bytes) {
    const PieceMover pieces{dst, dst_step, src, src_step, count, bytes};
    if (bytes < 2) return pieces.in_two<1>();
    if (bytes < 4) return pieces.in_two<2>();
    if (bytes < 8) return pieces.in_two<4>();
    if (bytes < 16) return pieces.in_two<8>();
    if (bytes < 32) return pieces.in_two<16>();
    if (bytes < 64) return pieces.in_two<32>();
    pieces.in_many();
  }

  Byte* dst;
  Index dst_step;
  const Byte* src;
  Index src_step, count, bytes;

 private:
  template <int kSize>
  ACL_INLINE static void part(Byte* to, const Byte* from, Index at) {
    constexpr int kStep = std::min(kSize, kVectorBytes);
    ACL_UNROLL
    for (int i = 0; i < kSize; i += kStep) {
      store(to + at + i, load<Vector<Byte, kStep>>(kFills ? from + i : from + at + i));
    }
  }

  // A piece of kSize to 2 * kSize bytes is its first kSize bytes and its last.
  template <int kSize>
  ACL_INLINE void in_two() const {
    Byte* to = dst;
    const Byte* from = src;
    if (bytes == kSize) {
      for (Index i = 0; i < count; ++i, to += dst_step, from += src_step) part<kSize>(to, from, 0);
      return;
    }
    for (Index i = 0; i < count; ++i, to += dst_step, from += src_step) {
      part<kSize>(to, from, 0);
      part<kSize>(to, from, bytes - kSize);
    }
  }

  ACL_INLINE void in_many() const {
    Byte* to = dst;
    const Byte* from = src;
    for (Index i = 0; i < count; ++i, to += dst_step, from += src_step) {
      Index at = 0;
      if (!kFills && bytes >= 256) {  // stores that straddle cache lines cost twice
        part<64>(to, from, 0);
        at = 64 - reinterpret_cast<std::uintptr_t>(to) % 64;
      }
      for (; at + 64 < bytes; at += 64) part<64>(to, from, at);
      part<64>(to, from, bytes - 64);
    }
  }
};

// One direction of a grid of pieces. Steps are in bytes.
struct Steps {
  Index count, dst, src;
};

// Moves rows x columns pieces of `unit` bytes, in the fewest and longest loops.
template <bool kFills>
inline void move_grid(Byte* dst, const Byte* src, Steps rows, Steps columns, Index unit) {
  if (kFills) rows.src = columns.src = 0;
  const auto merge = [&unit](Steps& steps) {
    if (steps.dst == unit && (kFills || steps.src == unit)) {
      unit *= steps.count;
      steps.count = 1;
    }
  };
  merge(columns);
  if (columns.count == 1) merge(rows);
  if (unit < 64 && columns.count < 8 && columns.count < rows.count) std::swap(rows, columns);
  if (columns.count == 1) std::swap(rows, columns);
  for (Index row = 0; row < rows.count; ++row, dst += rows.dst, src += rows.src) {
    PieceMover<kFills>::move(dst, columns.dst, src, columns.src, columns.count, unit);
  }
}

}  // namespace acl
