// activation((x - centre) * scale + shift + residual), with vectors over the channels: a batch norm
// whose statistics are known, or a gate. It is a kernel, and also a way for a convolution to read.
#pragma once

#include "kernels/cpu/gemm/epilogue.h"

namespace acl {

struct Rescaling {
  Activation activation;
  Index pixels_per_scale;  // so many pixels share a row of scales: an image's for a gate, else all
};

// Each may be null.
struct ChannelVectors {
  const float *centre, *scale, *shift;
};

// Evenly spaced pixels. `first` counts from the start of the batch, and the residual is dense.
struct PixelRun {
  Index first, count, channels;
  const float* source;
  Index source_stride;
  const float* residual;  // may be null
  float* target;
  Index target_stride;
};

void rescale_pixels(const Rescaling& rescaling, const ChannelVectors& vectors, PixelRun run);

}  // namespace acl
