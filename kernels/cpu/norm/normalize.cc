// The image-sized half of batch norm's gradient, over rows of dense channels.
#include "kernels/cpu/gemm/epilogue.h"
#include "kernels/cpu/norm/totals.h"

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

  const Index items = ceil_div(plan.rows, plan.rows_per_item),
              width = round_up(plan.channels, kLanes);
  for (int row = 0; row < 2; ++row) {
    add_item_sums(context, sums + row * width, items, 2 * width, plan.channels,
                  buffer<float>(context, 5) + row * plan.channels);
  }
}

ACL_KERNEL(normalize_adjoint);

}  // namespace
}  // namespace acl
