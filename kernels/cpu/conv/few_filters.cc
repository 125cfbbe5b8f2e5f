// Convolution with too few filters to fill a vector, such as a last layer that makes an image or
// the gradient of a first one. Vectors run over the channels instead, and each sum is folded into
// one lane at the end. The weights are not packed, but their channels have to be adjacent.
#include "kernels/cpu/conv/indirection.h"

namespace acl {
namespace {

constexpr int kMostFilters = 4;  // in a block

// As many as leave registers for the weights and one input, and for a pointer each.
constexpr int most_rows(int filters) {
  return std::min(8, std::min(16, kVectorRegisters - filters - 1) / filters);
}

struct FewFiltersPlan {
  Layer layer;
  PhaseGrid phases;
  Index pixel_pieces, max_pixels, block_pieces;
  Index block_filters;
};

// Stores the sum of each of kCount vectors, and may write up to a vector past them.
template <int kCount>
ACL_INLINE void store_folded(float* target, Floats* sums) {
  fold<std::min(kCount, kLanes)>(sums, kAdd);
  store(target, sums[0]);
  if constexpr (kCount > kLanes) store_folded<kCount - kLanes>(target + kLanes, sums + kLanes);
}

class FewFiltersItem {
 public:
  FewFiltersItem(const FewFiltersPlan& plan, const Context& context, Arena& arena)
      : plan_(plan),
        layer_(plan.layer),
        context_(context),
        indirection_(layer_.input, layer_.bank, layer_.planes, false, plan.max_pixels, arena),
        destinations_(plan.max_pixels, arena),
        taps_(arena.take<const float*>(layer_.bank.h * layer_.bank.w)),
        sums_(arena.take<float>(plan.max_pixels * kMostFilters + kLanes)) {}

  void run(const Share& share) {
    const FilterBank& bank = layer_.bank;
    indirection_.build(buffer<const float>(context_, kInput), share.rows, share.columns,
                       share.pixels);
    destinations_.build(layer_, context_, share);
    const Index per_group = ceil_div(bank.filters, plan_.block_filters);
    const Index pixels = share.pixels.size();
    for (Index block = share.blocks.begin; block < share.blocks.end; ++block) {
      const Index group = block / per_group, first = block % per_group * plan_.block_filters;
      const Index taps = point_at_taps(taps_, context_, layer_, share, group, first);
      const Index count = std::min(plan_.block_filters, bank.filters - first);
      with_constant<1, kMostFilters>(count, [&](auto filters) {
        constexpr int kFilters = decltype(filters)::value, kMostRows = most_rows(kFilters);
        for_each_even_tile<kMostRows>(pixels, [&](Range tile) ACL_LAMBDA {
          with_constant<1, kMostRows>(tile.size(), [&](auto height) {
            sum_tile<decltype(height)::value, kFilters>(tile.begin, taps, group * bank.channels);
          });
        });
        finish<kFilters>(pixels, group * bank.filters + first);
      });
    }
  }

 private:
  template <int kRows, int kFilters>
  __attribute__((noinline)) void sum_tile(Index row, Index taps, Index first_channel) {
    ACL_ASSERT(layer_.bank.channel_stride == 1 && row + kRows <= plan_.max_pixels);
    const Index channels = layer_.bank.channels, filter_stride = layer_.bank.filter_stride;
    Floats sums[kRows * kFilters] = {};
    for (Index t = 0; t < taps; ++t) {
      const float *inputs[kRows], *tap = taps_[t];
      ACL_UNROLL
      for (int r = 0; r < kRows; ++r) inputs[r] = indirection_.segment(t)[row + r] + first_channel;
      for_each_vector(channels, [&](Index c, Index lanes) ACL_LAMBDA {
        Floats weights[kFilters];
        ACL_UNROLL
        for (int f = 0; f < kFilters; ++f)
          weights[f] = load_first<Floats>(tap + f * filter_stride + c, lanes);
        ACL_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Floats values = load_first<Floats>(inputs[r] + c, lanes);
          ACL_UNROLL
          for (int f = 0; f < kFilters; ++f)
            sums[r * kFilters + f] = multiply_add(values, weights[f], sums[r * kFilters + f]);
        }
      });
    }
    store_folded<kRows * kFilters>(sums_ + row * kFilters, sums);
  }

  template <int kFilters>
  void finish(Index pixels, Index channel) {
    const auto add = [&](const auto& row_of) {
      for (Index i = 0; i < pixels; ++i)
        for (int f = 0; f < kFilters; ++f) sums_[i * kFilters + f] += row_of(i)[channel + f];
    };
    if (const float* bias = buffer<const float>(context_, kBias)) add([&](Index) { return bias; });
    if (context_.buffers[kResidual]) add([&](Index i) { return destinations_.addends[i]; });
    if (layer_.activation.function == kClamp) {
      const Clamp clamp(layer_.activation);
      for (Index i = 0; i < pixels * kFilters; i += kLanes)
        store(sums_ + i, clamp(load<Floats>(sums_ + i)));
    }
    layer_.activation.apply(sums_, pixels * kFilters);
    for (Index i = 0; i < pixels; ++i)
      std::memcpy(destinations_.targets[i] + channel, sums_ + i * kFilters,
                  sizeof(float[kFilters]));
  }

  const FewFiltersPlan& plan_;
  const Layer& layer_;
  const Context& context_;
  Indirection indirection_;
  Destinations destinations_;
  const float** taps_;
  float* sums_;
};

void conv_few_filters(const FewFiltersPlan& plan, Context& context) {
  const FilterBank& bank = plan.layer.bank;
  run_items<FewFiltersItem>(plan, context,
                            bank.groups * ceil_div(bank.filters, plan.block_filters));
}
ACL_KERNEL(conv_few_filters);

}  // namespace
}  // namespace acl
