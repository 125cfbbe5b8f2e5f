// Convolution in small groups; see group_vector.h. The weights are not packed, but the filters of
// all groups have to be adjacent.
#include "kernels/cpu/conv/group_vector.h"
#include "kernels/cpu/conv/indirection.h"

namespace acl {
namespace {

constexpr int kMostRows = kVectorRegisters >= 32 ? 8 : 6;  // each has a sum and an input
constexpr Index kTileLines = kMostRows * kVectorBytes / 64;

struct SmallGroupsPlan {
  Layer layer;
  PhaseGrid phases;
  Index pixel_pieces, max_pixels, block_pieces;
};

template <bool kIsNear>
class SmallGroupsItem {
 public:
  SmallGroupsItem(const SmallGroupsPlan& plan, const Context& context, Arena& arena)
      : first_channels_(GroupVector::first_channels(plan.layer.bank)),
        layer_(plan.layer),
        context_(context),
        indirection_(layer_.input, layer_.bank, layer_.planes, false, plan.max_pixels, arena),
        destinations_(plan.max_pixels, arena),
        taps_(arena.take<const float*>(layer_.bank.h * layer_.bank.w)) {}

  void run(const Share& share) {
    const FilterBank& bank = layer_.bank;
    indirection_.build(buffer<const float>(context_, kInput), share.rows, share.columns,
                       share.pixels);
    destinations_.build(layer_, context_, share);
    const Index taps = point_at_taps(taps_, context_, layer_, share, 0, 0);
    const Index pixels = share.pixels.size();
    Lookahead ahead = look_past(layer_.streams, context_, share.item, share.items);
    const Index input_lines = kTileLines * (share.columns.stride > 1 ? 4 : 1);
    for (Index index = share.blocks.begin; index < share.blocks.end; ++index) {
      const GroupVector vector(bank, index);
      for_each_even_tile<kMostRows>(pixels, [&](Range tile) ACL_LAMBDA {
        ahead.input.fetch(input_lines), ahead.output.fetch(kTileLines);
        ahead.residual.fetch(kTileLines);
        with_constant<1, kMostRows>(tile.size(), [&](auto height) {
          compute_tile<decltype(height)::value>(tile.begin, taps, vector);
        });
      });
    }
    if (!layer_.activation.needs_pass()) return;
    const Index first = GroupVector(bank, share.blocks.begin).filters.begin;
    const Index end = GroupVector(bank, share.blocks.end - 1).filters.end;
    for (Index i = 0; i < pixels; ++i)
      layer_.activation.apply(destinations_.targets[i] + first, end - first);
  }

 private:
  template <int kRows>
  __attribute__((noinline)) void compute_tile(Index row, Index taps, const GroupVector& vector) {
    ACL_ASSERT(layer_.bank.filter_stride == 1);
    ACL_ASSERT(vector.channels.size() <= kLanes && vector.filters.size() <= kLanes);
    const Index depth = layer_.bank.channels, channel_stride = layer_.bank.channel_stride;
    const Index channel = vector.channels.begin, filter = vector.filters.begin;
    const float* bias = buffer<const float>(context_, kBias);
    vector.with_lanes([&](Index channels, Index filters) ACL_LAMBDA {
      Floats sums[kRows];
      ACL_UNROLL
      for (int r = 0; r < kRows; ++r)
        sums[r] = bias ? load_first<Floats>(bias + filter, filters) : Floats{};
      for (Index t = 0; t < taps; ++t) {
        Floats inputs[kRows];
        ACL_UNROLL
        for (int r = 0; r < kRows; ++r)
          inputs[r] = load_first<Floats>(indirection_.segment(t)[row + r] + channel, channels);
        const float* tap = taps_[t] + filter;
        LanePicker<kIsNear> pick = first_channels_;
        for (Index c = 0; c < depth; ++c, pick.move_one_lane_up()) {
          const Floats weights = load_first<Floats>(tap + c * channel_stride, filters);
          ACL_UNROLL
          for (int r = 0; r < kRows; ++r) sums[r] = multiply_add(pick(inputs[r]), weights, sums[r]);
        }
      }
      const Clamp clamp(layer_.activation);
      const bool has_residual = context_.buffers[kResidual];
      ACL_UNROLL
      for (int r = 0; r < kRows; ++r) {
        if (has_residual)
          sums[r] += load_first<Floats>(destinations_.addends[row + r] + filter, filters);
        store_first(destinations_.targets[row + r] + filter, clamp(sums[r]), filters);
      }
    });
  }

  LanePicker<kIsNear> first_channels_;
  const Layer& layer_;
  const Context& context_;
  Indirection indirection_;
  Destinations destinations_;
  const float** taps_;
};

void conv_small_groups(const SmallGroupsPlan& plan, Context& context) {
  GroupVector::with_nearness(plan.layer.bank, [&](auto is_near) {
    run_items<SmallGroupsItem<decltype(is_near)::value>>(plan, context,
                                                         GroupVector::count(plan.layer.bank));
  });
}
ACL_KERNEL(conv_small_groups);

}  // namespace
}  // namespace acl
