#include "kernels/cpu/gemm/bfloat16.h"

#include "kernels/cpu/gemm/rounding.h"

namespace acl {
namespace {

enum Part { kWhole, kHigh, kLow };

// An infinity's high part is one. Were it infinite, its product with a low part of zero, or of the
// other sign, would make the sum NaN.
template <Part kPart>
ACL_INLINE Floats part_of(Floats x) {
  if (kPart == kWhole) return x;
  const Words bits = Words(x), size = bits & 0x7FFFFFFF;
  const Words finite = (size < 0x7F7F8000 ? bits + 0x8000 : bits) & 0xFFFF0000;
  const Floats high = Floats(size < 0x7F800000 ? finite : (bits ^ size) | 0x3F800000);
  return kPart == kHigh ? high : x - high;
}

ACL_INLINE Floats load_until(const float* line, Index first, Index length) {
  return first < length ? load_first<Floats>(line + first, length - first) : Floats{};
}

// A matrix of words, of which read(row, first column) gives a vector, as it is or transposed.
template <class Read>
ACL_INLINE void write_words(Factor target, Index rows, Index columns, bool transposes,
                            const Read& read) {
  for (Index row = 0; !transposes && row < rows; ++row) {
    for (Index i = 0; i < columns; i += kLanes) store(target.vector_at(row, i), read(row, i));
  }
  for (Index row = 0; transposes && row < rows; row += kLanes) {
    for (Index column = 0; column < columns; column += kLanes) {
      Words block[kLanes];
      for (int i = 0; i < kLanes; ++i) block[i] = row + i < rows ? read(row + i, column) : Words{};
      transpose(block);
      for (int i = 0; i < kLanes && column + i < columns; ++i)
        store(target.vector_at(column + i, row), block[i]);
    }
  }
}

template <Part kPart>
void round_part(Arithmetic arithmetic, Side side, Factor target, Lines source, bool is_along) {
  const auto round = [unit = arithmetic.unit](Floats a, Floats b) ACL_LAMBDA {
    return round_both(unit, part_of<kPart>(a), part_of<kPart>(b));
  };
  const Index length = source.length;
  if (is_along) {
    return write_words(target, source.count, arithmetic.steps(length), side == kRightFactor,
                       [&](Index line, Index step) ACL_LAMBDA {
                         const float* values = source[line];
                         return Words(round(load_until(values, 2 * step, length),
                                            load_until(values, 2 * step + kLanes, length)));
                       });
  }
  write_words(target, arithmetic.steps(source.count), length, side == kLeftFactor,
              [&](Index step, Index first) ACL_LAMBDA {
                const auto values = [&](Index line) ACL_LAMBDA {
                  return line < source.count ? load_until(source[line], first, length) : Floats{};
                };
                const Halves both = round(values(2 * step), values(2 * step + 1));
                return Words(shuffle_halves<true>(both, both, kHalfLanes));
              });
}

}  // namespace

void round_factor(Arithmetic arithmetic, Side side, Factor target, Lines source, bool is_along) {
  if (arithmetic.parts == 1) return round_part<kWhole>(arithmetic, side, target, source, is_along);
  round_part<kHigh>(arithmetic, side, target, source, is_along);
  target.words += target.part_stride;
  round_part<kLow>(arithmetic, side, target, source, is_along);
}

}  // namespace acl
