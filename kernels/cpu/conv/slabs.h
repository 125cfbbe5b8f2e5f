// A weight gradient sums over every pixel. To share that between threads with the same bits on
// every run, the pixels are cut into *slabs* with a sum each, and those are added in order.
#pragma once

#include "kernels/cpu/base/kernel.h"

namespace acl {

// The buffers of the weight-gradient kernels.
enum GradientBuffer { kImages, kCotangent, kWindowPhases, kGradient, kSlabSums };

// The first slab sums straight into the gradient.
inline float* slab_sum(const Context& context, Index slab, Index size) {
  return slab ? buffer<float>(context, kSlabSums) + (slab - 1) * size
              : buffer<float>(context, kGradient);
}

inline void add_slabs(Context& context, Index slabs, Index size) {
  if (slabs == 1) return;
  parallel_ranges(context, size, 4096, [&](Index begin, Index end) {
    float* __restrict total = slab_sum(context, 0, size);
    for (Index slab = 1; slab < slabs; ++slab) {
      const float* __restrict part = slab_sum(context, slab, size);
      for (Index i = begin; i < end; ++i) total[i] += part[i];
    }
  });
}

}  // namespace acl
