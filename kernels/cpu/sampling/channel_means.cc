// Pools each channel of dense, channels-last images to its sum over a divisor. An item sums one
// piece of an image's pixels, which keeps it on the core that wrote them.
#include "kernels/cpu/base/kernel.h"
#include "kernels/cpu/simd/vector.h"

namespace acl {
namespace {

struct ChannelMeansPlan {
  Index images, pixels, channels;
  Index pieces;  // of each image
  double divisor;
};

constexpr Index kRun = 16;  // pixels that are summed in registers

// Writes the sums of dense `rows` over `divisor`. `running` has room for whole vectors.
void sum_rows(const float* rows, Index count, Index channels, float divisor, float* running,
              float* target) {
  for (Index first = 0; first < count; first += kRun) {
    const Index end = std::min(count, first + kRun);
    for_each_vector(channels, [&](Index c, Index lanes) ACL_LAMBDA {
      Floats even = {}, odd = {};
      Index row = first;
      for (; row + 2 <= end; row += 2) {
        even += load_first<Floats>(rows + row * channels + c, lanes);
        odd += load_first<Floats>(rows + (row + 1) * channels + c, lanes);
      }
      if (row < end) even += load_first<Floats>(rows + row * channels + c, lanes);
      const Floats sum = even + odd + (first ? load<Floats>(running + c) : Floats{});
      store(running + c, sum);
      if (end == count) store_first(target + c, sum / divisor, lanes);
    });
  }
}

// Buffers: x; each piece's sums, as [images, pieces, channels], or null for one piece; the result.
void channel_means(const ChannelMeansPlan& plan, Context& context) {
  ACL_ASSERT(0 < plan.pieces && plan.pieces <= plan.pixels);
  const Index channels = plan.channels, scratch = round_up(channels, kLanes) * sizeof(float);
  const bool is_split = plan.pieces > 1;
  float *result = buffer<float>(context, 2), *sums = is_split ? buffer<float>(context, 1) : result;
  parallel_for(context, plan.images * plan.pieces, scratch, [&](Index item, void* running) {
    const Range pixels = piece_of(plan.pixels, plan.pieces, item % plan.pieces);
    const Index first = item / plan.pieces * plan.pixels + pixels.begin;
    sum_rows(buffer<const float>(context, 0) + first * channels, pixels.size(), channels,
             is_split ? 1 : plan.divisor, static_cast<float*>(running), sums + item * channels);
  });
  if (!is_split) return;
  parallel_for(context, plan.images, scratch, [&](Index image, void* running) {
    sum_rows(sums + image * plan.pieces * channels, plan.pieces, channels, plan.divisor,
             static_cast<float*>(running), result + image * channels);
  });
}
ACL_KERNEL(channel_means);

}  // namespace
}  // namespace acl
