// Products of float32 matrices in bfloat16: rounding the factors, multiplying, and finishing sums.
//
// With two *parts*, each number is the sum of a high bfloat16 and a low one, and a product is three
// products. The fourth, of the low parts, is below float32's own rounding over any useful depth.
#pragma once

#include "kernels/cpu/base/arena.h"
#include "kernels/cpu/gemm/epilogue.h"
#include "kernels/cpu/gemm/steps.h"

namespace acl {

using Bfloat16 = std::uint16_t;

struct Arithmetic {
  MatrixUnit unit;
  Index parts;  // none for float32

  Index steps(Index depth) const { return round_up(ceil_div(depth, 2), granule(unit)); }
};

// A factor in bfloat16, as steps.h lays it out. Strides count words.
struct Rounded {
  Word* words;
  Index stride, part_stride;

  Rounded at(Index row, Index column) const {
    return {words + row * stride + column, stride, part_stride};
  }
};

// Room for a left factor. Its rows are an odd number of cache lines, and have a vector to spare.
inline Rounded take_left(Arena& arena, Arithmetic arithmetic, Index rows, Index steps) {
  const Index stride = round_up(steps + kLanes, 16) | 16, size = round_up(rows, kLanes) * stride;
  return {arena.take<Word>(arithmetic.parts * size), stride, size};
}

// Runs of `length` adjacent floats: `stride` apart, or else at the offset `stride` from a table's.
struct Lines {
  const float* first;
  Index stride, count, length;
  const float* const* table = nullptr;

  const float* operator[](Index i) const { return table ? table[i] + stride : first + i * stride; }
};

enum Side { kLeftFactor, kRightFactor };

// Writes a factor whose depth runs along the lines, or else across them. Zeros fill the last steps,
// and a panel's last vector. A left factor's rows are written in whole vectors.
void round_factor(Arithmetic arithmetic, Side side, Rounded target, Lines source, bool is_along);

// A matrix in which one of the two strides is 1. `width` is a left factor's rows, or a panel's
// columns.
inline void round_matrix(Arithmetic arithmetic, Side side, Rounded target, const float* first,
                         Index width, Index width_stride, Index depth, Index depth_stride) {
  const bool is_along = depth_stride == 1 && (width_stride != 1 || side == kLeftFactor);
  round_factor(arithmetic, side, target,
               is_along ? Lines{first, width_stride, width, depth}
                        : Lines{first, depth_stride, depth, width},
               is_along);
}

// The product of one group of rows and a panel. `sums` are as for `multiply_steps`.
void multiply_rounded(Arithmetic arithmetic, Rounded left, Rounded panel, Index rows, Index steps,
                      float* sums, bool adds_to_sums, Upcoming& upcoming);

// What becomes of a block's sums: activation((sum + bias) * scale + shift + addend).
struct Ending {
  Index columns;
  const float* bias;  // may be null
  FilterScales scales;
  Activation activation;
  bool gives_bfloat16;

  static Ending none(Index columns) { return {columns, nullptr, {}, {}, false}; }
};

// Where the rows of a group go. With no addend, its pointer is null.
struct RowEnd {
  void* target;
  const float* addend;
};

// Overwrites `sums`, which has kSumColumns for each row.
void finish_sums(Arithmetic arithmetic, const Ending& ending, float* sums, const RowEnd* ends,
                 Index rows);

// Multiplies all rows of a left factor by a panel, and finishes each where `end_of(row)` says.
template <class EndOf>
void multiply_and_finish(Arithmetic arithmetic, Rounded left, Rounded panel, Index rows,
                         Index steps, const Ending& ending, const void* next, const EndOf& end_of) {
  alignas(64) float sums[kMostGroupRows * kSumColumns];
  Upcoming upcoming = {reinterpret_cast<std::uintptr_t>(sums), 0};
  if (next) upcoming = fetch_meanwhile(arithmetic.unit, next, panel.stride / kLanes, rows);
  for_each_group(arithmetic.unit, rows, [&](Range group) {
    RowEnd ends[kMostGroupRows];
    for (Index r = 0; r < group.size(); ++r) ends[r] = end_of(group.begin + r);
    multiply_rounded(arithmetic, left.at(group.begin, 0), panel, group.size(), steps, sums, false,
                     upcoming);
    finish_sums(arithmetic, ending, sums, ends, group.size());
  });
}

}  // namespace acl
