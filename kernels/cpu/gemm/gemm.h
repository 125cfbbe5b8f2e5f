// The matrix product inside every dense convolution. A tile of sums, a few rows by a few vectors,
// stays in registers over the whole depth; each step loads one row of a packed *panel* and
// broadcasts one value for each row of the tile.
//
// Rows are reached through pointers, so stride, dilation, padding and views all vanish into a
// table, and the input is never copied into columns.
#pragma once

#include "kernels/cpu/base/lookahead.h"
#include "kernels/cpu/gemm/epilogue.h"

namespace acl {

constexpr int kMaxVectors = kVectorRegisters >= 32 ? 4 : 3;

struct Product {
  // The depth is `segments` runs of `depth` values. Row r of segment s starts at
  // inputs[s * inputs_stride + r] + input_offset, and the segment's part of the panel at panels[s].
  const float* const* inputs;
  Index inputs_stride, input_offset;
  const float* const* panels;
  Index segments, depth;

  Index rows, columns;  // a panel's row is `columns` rounded up to whole vectors

  const float* start;  // the sums start from start[r * start_stride], which holds whole vectors
  Index start_stride;
  FilterScales scales;          // for the finished sums
  const float* const* addends;  // if not null, row r gains addends[r] + addend_offset
  Index addend_offset;
  float* const* targets;  // row r is stored at targets[r] + target_offset
  Index target_offset;
  Activation activation;
};

// Also fetches some of `lookahead`, a line every few steps.
void multiply(const Product& product, Lookahead& lookahead);

// The same with the input transposed: one segment, in which step k of row r is the value at
// inputs[k] + input_offset + r.
void multiply_transposed(const Product& product);

// A row of zeros as wide as any panel.
alignas(64) inline constexpr float kZeroRow[kMaxVectors * kLanes] = {};

}  // namespace acl
