// A matrix product of small blocks that are in cache, reached by strides and not through pointers.
#pragma once

#include "kernels/cpu/base/kernel.h"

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

void multiply_strided(const StridedProduct& product);

}  // namespace acl
