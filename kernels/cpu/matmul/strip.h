// The product of some rows with a *strip*: a few panels side by side, over one chunk of the depth.
#pragma once

#include "kernels/cpu/gemm/epilogue.h"
#include "kernels/cpu/matmul/fetcher.h"

namespace acl {

constexpr int kMostPanelVectors = kVectorRegisters >= 32 ? 4 : 3;

// The columns of `b` that one register tile reads. Each row holds whole vectors.
struct Panel {
  const float* data;
  Index stride, columns;
};

struct Strip {
  const float* inputs;  // rows of `depth` adjacent values
  Index input_stride, rows, depth;
  const Panel* panels;
  Index panel_count, columns;

  const float *bias, *addend;  // either may be null; the addend may be the target
  float* target;
  Index target_stride;  // the addend's too
  Activation activation;
};

// Also gives `fetcher` its turns.
void multiply_strip(const Strip& strip, Fetcher& fetcher);

}  // namespace acl
