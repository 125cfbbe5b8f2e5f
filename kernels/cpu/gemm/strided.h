// A matrix product of small blocks that are in cache, reached by strides and not through pointers.
#pragma once

#include "kernels/cpu/gemm/bfloat16.h"

namespace acl {

// Element (row, step) is at data[row * row_stride + step * step_stride].
struct LeftFactor {
  const float* data;
  Index row_stride, step_stride;
};

struct StridedProduct {
  LeftFactor left;
  const float* right;  // a row for each step
  Index right_stride;
  float* target;
  Index target_stride;
  Index rows, columns, depth;  // `right` and `target` have room for whole vectors of columns
  bool adds_to_target;
};

// Multiplies in float32, or rounds both factors to bfloat16 each time, which costs little in cache.
class StridedMultiplier {
 public:
  StridedMultiplier(Arithmetic arithmetic, Arena& arena)
      : arithmetic_(arithmetic),
        left_(take_left(arena, arithmetic, kMostRows, kMostDepth / 2)),
        panel_(arena.take<Word>(arithmetic.parts * kMostDepth / 2 * kSumColumns)) {}

  // Needs a UnitScope.
  void operator()(const StridedProduct& product) const;

 private:
  static constexpr Index kMostRows = 96, kMostDepth = 128;

  Arithmetic arithmetic_;
  Rounded left_;
  Word* panel_;
};

}  // namespace acl
