// The image-sized half of batch norm's gradient, over rows of dense channels.
#include "kernels/cpu/gemm/epilogue.h"

namespace acl {
namespace {

struct NormalizePlan {
  Index rows, channels, rows_per_item;
  Activation activation;  // a clamp, or none
};

// Buffers: x, centre, normalize's result or null, its cotangent; each item's sums, as
// [items, 2, channels rounded up to whole vectors]; their total, as [2, channels]: the scale's
// gradient, then the shift's.
void normalize_adjoint(const NormalizePlan& plan, Context& context) {
  const float *x = buffer<float>(context, 0), *centre = buffer<float>(context, 1),
              *result = buffer<float>(context, 2), *cotangent = buffer<float>(context, 3);
  float* sums = buffer<float>(context, 4);
  parallel_ranges(context, plan.rows, plan.rows_per_item, [=](Index begin, Index end) {
    const Clamp clamp(plan.activation);
    const Index channels = plan.channels, width = round_up(channels, kLanes);
    float* of_scale = sums + begin / plan.rows_per_item * 2 * width;
    float* of_shift = of_scale + width;
    std::fill_n(of_scale, 2 * width, 0.f);
    for (Index row = begin * channels; row < end * channels; row += channels) {
      for (Index c = 0; c < channels; c += kLanes) {
        const auto read = [&](const float* from) {
          return load_first<Floats>(from + c, channels - c);
        };
        Floats change = read(cotangent + row);
        if (result) {
          const Floats y = read(result + row);
          change = y > clamp.low ? change : Floats{};
          change = y < clamp.high ? change : Floats{};
        }
        const Floats centred = read(x + row) - read(centre);
        store(of_scale + c, multiply_add(change, centred, load<Floats>(of_scale + c)));
        store(of_shift + c, change + load<Floats>(of_shift + c));
      }
    }
  });

  // In float64, because a large image has thousands of items.
  constexpr Index kPiece = 64;
  const Index items = ceil_div(plan.rows, plan.rows_per_item),
              width = round_up(plan.channels, kLanes);
  const Index pieces = ceil_div(plan.channels, kPiece);
  parallel_for(context, 2 * pieces, 0, [&](Index piece, void*) {
    const Index row = piece / pieces, first = piece % pieces * kPiece;
    const Index count = std::min(kPiece, plan.channels - first);
    double totals[kPiece] = {};
    for (Index item = 0; item < items; ++item) {
      const float* part = sums + (2 * item + row) * width + first;
      for (Index c = 0; c < count; ++c) totals[c] += part[c];
    }
    std::copy_n(totals, count, buffer<float>(context, 5) + row * plan.channels + first);
  });
}

ACL_KERNEL(normalize_adjoint);

}  // namespace
}  // namespace acl
