// What the kernels of `matmul` share: a batch of products of strided matrices, and its buffers.
#pragma once

#include "kernels/cpu/gemm/epilogue.h"

namespace acl {

constexpr int kBatchAxes = 6;

enum MatmulBuffer { kLeft, kRight, kColumnBias, kAddend, kProduct };

// Strides count elements. One of the last two is 1.
struct Matrices {
  Index batch_strides[kBatchAxes], row_stride, column_stride;
};

// One product of the batch. The residual may be null.
struct Member {
  const float *a, *b, *residual;
  float* result;
};

// result = activation(a [rows, depth] . b [depth, columns] + bias + residual). The result is dense.
struct MatrixProduct {
  Index batch[kBatchAxes];  // the last axis first, and then ones
  Index count, rows, depth, columns;
  Matrices a, b, residual;
  Activation activation;

  Member member(const Context& context, Index index) const {
    Member found = {buffer<const float>(context, kLeft), buffer<const float>(context, kRight),
                    buffer<const float>(context, kAddend),
                    buffer<float>(context, kProduct) + index * rows * columns};
    for (int axis = 0; index > 0; ++axis) {
      const Index place = index < batch[axis] ? index : index % batch[axis];
      index = index < batch[axis] ? 0 : index / batch[axis];
      found.a += place * a.batch_strides[axis];
      found.b += place * b.batch_strides[axis];
      if (found.residual) found.residual += place * residual.batch_strides[axis];
    }
    return found;
  }
};

}  // namespace acl
