#include "kernels/cpu/gemm/bfloat16.h"

#include "kernels/cpu/gemm/amx.h"

namespace acl {
namespace {

using Halves = Vector<Bfloat16, kVectorBytes>;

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

template <bool kInterleaves, std::size_t... kLane>
ACL_INLINE Halves shuffle_halves(Halves a, Halves b, std::index_sequence<kLane...>) {
#define ACL_LANES (kInterleaves ? kLane / 2 + kLane % 2 * kLanes : 2 * kLane + 1)...
#if defined(__clang__)
  return __builtin_shufflevector(a, b, ACL_LANES);
#else
  return __builtin_shuffle(a, b, Halves{ACL_LANES});
#endif
#undef ACL_LANES
}

constexpr auto kHalfLanes = std::make_index_sequence<2 * kLanes>();

// The lanes of `a` and then those of `b`, rounded with ties to even.
ACL_INLINE Halves round_both([[maybe_unused]] MatrixUnit unit, Floats a, Floats b) {
#if defined(ACL_HAS_AMX)
  if (unit != kModelOfAmx) {
    Halves both;
    asm volatile("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(a), "v"(b));
    return both;
  }
#endif
  const auto round = [](Floats x) ACL_LAMBDA {
    const Words bits = Words(x);
    return Halves(x == x ? bits + 0x7FFF + (bits >> 16 & 1) : bits | 0x400000);
  };
  return shuffle_halves<false>(round(a), round(b), kHalfLanes);
}

ACL_INLINE Floats load_until(const float* line, Index first, Index length) {
  return first < length ? load_first<Floats>(line + first, length - first) : Floats{};
}

// A matrix of words, of which read(row, first column) gives a vector, as it is or transposed.
template <class Read>
ACL_INLINE void write_words(Word* target, Index stride, Index rows, Index columns, bool transposes,
                            const Read& read) {
  for (Index row = 0; !transposes && row < rows; ++row) {
    for (Index i = 0; i < columns; i += kLanes) store(target + row * stride + i, read(row, i));
  }
  for (Index row = 0; transposes && row < rows; row += kLanes) {
    for (Index column = 0; column < columns; column += kLanes) {
      Words block[kLanes];
      for (int i = 0; i < kLanes; ++i) block[i] = row + i < rows ? read(row + i, column) : Words{};
      transpose(block);
      for (int i = 0; i < kLanes && column + i < columns; ++i)
        store(target + (column + i) * stride + row, block[i]);
    }
  }
}

template <Part kPart>
void round_part(Arithmetic arithmetic, Side side, Word* target, Index stride, Lines source,
                bool is_along) {
  const auto round = [unit = arithmetic.unit](Floats a, Floats b) ACL_LAMBDA {
    return round_both(unit, part_of<kPart>(a), part_of<kPart>(b));
  };
  const Index length = source.length;
  if (is_along) {
    return write_words(target, stride, source.count, arithmetic.steps(length), side == kRightFactor,
                       [&](Index line, Index step) ACL_LAMBDA {
                         const float* values = source[line];
                         return Words(round(load_until(values, 2 * step, length),
                                            load_until(values, 2 * step + kLanes, length)));
                       });
  }
  write_words(target, stride, arithmetic.steps(source.count), length, side == kLeftFactor,
              [&](Index step, Index first) ACL_LAMBDA {
                const auto values = [&](Index line) ACL_LAMBDA {
                  return line < source.count ? load_until(source[line], first, length) : Floats{};
                };
                const Halves both = round(values(2 * step), values(2 * step + 1));
                return Words(shuffle_halves<true>(both, both, kHalfLanes));
              });
}

template <int kVectors>
void finish_rows(MatrixUnit unit, const Ending& ending, float* sums, const RowEnd* ends,
                 Index rows) {
  const Index columns = ending.columns;
  const auto for_each_vector = [&](const auto& body) ACL_LAMBDA {
    ACL_UNROLL
    for (int v = 0; v < kVectors; ++v)
      body(v, v * kLanes, v + 1 < kVectors ? kLanes : columns - v * kLanes);
  };
  Floats bias[kVectors] = {};
  FilterScales::Loaded scales[kVectors];
  for_each_vector([&](int v, Index first, Index lanes) ACL_LAMBDA {
    if (ending.bias) bias[v] = load_first<Floats>(ending.bias + first, lanes);
    scales[v] = ending.scales.load(first, lanes);
  });
  const Clamp clamp(ending.activation);
  const bool needs_pass = ending.activation.needs_pass(), gives_bfloat16 = ending.gives_bfloat16;
  const auto put = [&](void* target, const Floats* values) ACL_LAMBDA {
    for_each_vector([&](int v, Index first, Index lanes) ACL_LAMBDA {
      if (!gives_bfloat16)
        return store_first(static_cast<float*>(target) + first, values[v], lanes);
      if (v % 2) return;
      const Halves both = round_both(unit, values[v], values[std::min(v + 1, kVectors - 1)]);
      store_first(static_cast<Bfloat16*>(target) + first, both, columns - first);
    });
  };
  for (Index r = 0; r < rows; ++r) {
    const RowEnd end = ends[r];
    float* own = sums + r * kSumColumns;
    Floats values[kVectors];
    for_each_vector([&](int v, Index first, Index lanes) ACL_LAMBDA {
      Floats value = scales[v](load<Floats>(own + first) + bias[v]);
      if (end.addend) value += load_first<Floats>(end.addend + first, lanes);
      values[v] = clamp(value);
      if (needs_pass) store(sums + (r * kVectors + v) * kLanes, value);
    });
    if (!needs_pass) put(end.target, values);
  }
  if (!needs_pass) return;
  ending.activation.apply(sums, rows * kVectors * kLanes);
  for (Index r = 0; r < rows; ++r)
    put(ends[r].target, reinterpret_cast<const Floats*>(sums) + r * kVectors);
}

}  // namespace

void round_factor(Arithmetic arithmetic, Side side, Rounded target, Lines source, bool is_along) {
  Word* words = target.words;
  if (arithmetic.parts == 1)
    return round_part<kWhole>(arithmetic, side, words, target.stride, source, is_along);
  round_part<kHigh>(arithmetic, side, words, target.stride, source, is_along);
  round_part<kLow>(arithmetic, side, words + target.part_stride, target.stride, source, is_along);
}

void multiply_rounded(Arithmetic arithmetic, Rounded left, Rounded panel, Index rows, Index steps,
                      float* sums, bool adds_to_sums, Upcoming& upcoming) {
  const auto multiply = [&](Index left_part, Index panel_part, Upcoming& fetched) {
    multiply_steps(
        arithmetic.unit, kBfloat16Steps,
        {left.words + left_part, left.stride * Index(sizeof(Word)), panel.words + panel_part, rows,
         panel.stride / kLanes, steps, sums, std::exchange(adds_to_sums, true)},
        fetched);
  };
  if (arithmetic.parts == 2) {
    Upcoming low = {upcoming.next + panel.part_stride * sizeof(Word), upcoming.step};
    Upcoming nothing = {upcoming.next, 0};
    multiply(0, panel.part_stride, low);
    multiply(left.part_stride, 0, nothing);
  }
  multiply(0, 0, upcoming);
}

void finish_sums(Arithmetic arithmetic, const Ending& ending, float* sums, const RowEnd* ends,
                 Index rows) {
  with_constant<1, kSumVectors>(ceil_div(ending.columns, kLanes), [&](auto vectors) {
    finish_rows<decltype(vectors)::value>(arithmetic.unit, ending, sums, ends, rows);
  });
}

}  // namespace acl
