#include "kernels/cpu/norm/rescale.h"

namespace acl {
namespace {

constexpr int kPixels = 4;  // which share each load of the vectors

template <int kCount>
ACL_INLINE void rescale_few(const Activation& activation, const ChannelVectors vectors,
                            const PixelRun run) {
  const Clamp clamp(activation);
  // Adding minus zero changes nothing, and plus zero is what a maximum with zero makes of it.
  const Floats no_shift = splat<Floats>(clamp.low[0] == 0 ? 0.f : -0.f);
  for_each_vector(run.channels, [&](Index c, Index lanes) ACL_LAMBDA {
    const auto read = [&](const float* from)
                          ACL_LAMBDA { return load_first<Floats>(from + c, lanes); };
    const Floats centre = vectors.centre ? read(vectors.centre) : Floats{};
    const Floats scale = vectors.scale ? read(vectors.scale) : splat<Floats>(1);
    const Floats shift = vectors.shift ? read(vectors.shift) : no_shift;
    Floats values[kCount];
    ACL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      values[i] = multiply_add(read(run.source + i * run.source_stride) - centre, scale, shift);
      if (run.residual) values[i] += read(run.residual + i * run.channels);
    }
    ACL_UNROLL
    for (int i = 0; i < kCount; ++i)
      store_first(run.target + i * run.target_stride + c, clamp(values[i]), lanes);
  });
  for (int i = 0; activation.needs_pass() && i < kCount; ++i)
    activation.apply(run.target + i * run.target_stride, run.channels);
}

struct RescalePlan {
  Image input, output;
  Rescaling rescaling;
  Index pixels_per_item;
};

// Buffers: x; centre, scale, shift and residual, or null; the result, which may be x.
void rescale(const RescalePlan& plan, Context& context) {
  const Image &in = plan.input, &out = plan.output;
  ACL_ASSERT(in.c_stride == 1 && out.c_stride == 1);
  const ChannelVectors vectors{buffer<float>(context, 1), buffer<float>(context, 2),
                               buffer<float>(context, 3)};
  const float* residual = buffer<float>(context, 4);
  parallel_ranges(context, in.n * in.h * in.w, plan.pixels_per_item, [&](Index pixel, Index end) {
    while (pixel < end) {
      const Index image = pixel / in.w / in.h, y = pixel / in.w % in.h, x = pixel % in.w;
      const Index count = std::min(in.w - x, end - pixel);
      rescale_pixels(plan.rescaling, vectors,
                     {pixel, count, in.c, buffer<float>(context, 0) + in.at(image, y, x),
                      in.w_stride, residual ? residual + pixel * in.c : nullptr,
                      buffer<float>(context, 5) + out.at(image, y, x), out.w_stride});
      pixel += count;
    }
  });
}
ACL_KERNEL(rescale);

}  // namespace

void rescale_pixels(const Rescaling& rescaling, const ChannelVectors& vectors, PixelRun run) {
  ChannelVectors own = vectors;
  if (own.scale) own.scale += run.first / rescaling.pixels_per_scale * run.channels;
  Index sharing = rescaling.pixels_per_scale - run.first % rescaling.pixels_per_scale;
  while (run.count > 0) {
    const Index count = std::min(run.count, sharing) >= kPixels ? kPixels : 1;
    if (count == kPixels) {
      rescale_few<kPixels>(rescaling.activation, own, run);
    } else {
      rescale_few<1>(rescaling.activation, own, run);
    }
    run.count -= count, sharing -= count;
    run.source += count * run.source_stride, run.target += count * run.target_stride;
    if (run.residual) run.residual += count * run.channels;
    if (sharing == 0 && own.scale) own.scale += run.channels;
    if (sharing == 0) sharing = rescaling.pixels_per_scale;
  }
}

}  // namespace acl
