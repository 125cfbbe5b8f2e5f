// A matrix product of small blocks that are in cache, reached by strides and not through pointers.
#pragma once

#include "kernels/cpu/gemm/bfloat16.h"

namespace acl {

// Element (row, step) is at data[row * row_stride + step * step_stride].
struct LeftFactor {
  const float* data;
  Index row_stride, step_stride;
  Word* rounded = nullptr;  // where `StridedMultiplier::round` keeps it for several products
};

struct RightFactor {
  const float* data;  // a row for each step
  Index stride;
  Word* rounded = nullptr;
};

struct StridedProduct {
  LeftFactor left;
  RightFactor right;
  float* target;
  Index target_stride;
  Index rows, columns, depth;  // `right` and `target` have room for whole vectors of columns
  bool adds_to_target;
  bool has_spare_rows = false;  // the target has room for a multiple of kLanes
};

// Multiplies in float32 or in bfloat16. It has so many words for the factors that are not kept.
class StridedMultiplier {
 public:
  StridedMultiplier(Arithmetic arithmetic, Index most_left, Index most_right, Arena& arena)
      : arithmetic_(arithmetic),
        left_(arena.take<Word>(most_left)),
        right_(arena.take<Word>(most_right)) {}

  // The words that a rounded factor takes.
  static Index left_size(Arithmetic arithmetic, Index rows, Index depth) {
    return arithmetic.parts * Factor::left_size(rows, arithmetic.steps(depth));
  }

  static Index right_size(Arithmetic arithmetic, Index depth, Index columns) {
    return arithmetic.parts * arithmetic.steps(depth) * round_up(columns, kLanes);
  }

  // Products with this factor then have to be of just these sizes.
  void round(const LeftFactor& left, Index rows, Index depth) const;
  void round(const RightFactor& right, Index depth, Index columns) const;

  // Needs a UnitScope.
  void operator()(StridedProduct product) const;

 private:
  Factor panel_of(const RightFactor& right, Index depth, Index first, Index columns) const;

  Arithmetic arithmetic_;
  Word *left_, *right_;
};

}  // namespace acl
