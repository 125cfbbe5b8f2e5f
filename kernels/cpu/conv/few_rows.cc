// A layer with few output pixels, the rows of its product, and weights that are not packed, as when
// decoding one token. Reading the weights takes all of the time, so they are read once, in order,
// where they lie. A block is some columns of the result, whose sums wait in the first-level cache.
#include "kernels/cpu/conv/indirection.h"
#include "kernels/cpu/conv/panels.h"

namespace acl {
namespace {

constexpr int kDepth = 4;                       // rows of the weights that are read side by side
constexpr int kVectors = kVectorRegisters / 8;  // of each, so that they fill half of the registers

struct FewRowsPlan {
  Layer layer;
  PhaseGrid phases;
  Index pixel_pieces, max_pixels, block_pieces;
  Index block_columns;  // whole vectors
};

class FewRowsItem {
 public:
  FewRowsItem(const FewRowsPlan& plan, const Context& context, Arena& arena)
      : layer_(plan.layer),
        context_(context),
        stride_(plan.block_columns),
        indirection_(layer_.input, layer_.bank, layer_.planes, false, plan.max_pixels, arena),
        destinations_(plan.max_pixels, arena),
        taps_(arena.take<const float*>(layer_.bank.h * layer_.bank.w)),
        sums_(arena.take<float>(plan.max_pixels * stride_)) {}

  void run(const Share& share) {
    ACL_ASSERT(share.blocks.size() == 1);
    indirection_.build(buffer<const float>(context_, kInput), share.rows, share.columns,
                       share.pixels);
    destinations_.build(layer_, context_, share);
    const Index rows = share.pixels.size(), channels = layer_.bank.channels;
    const Index first = share.blocks.begin * stride_;
    const Index count = std::min(stride_, layer_.bank.filters - first);

    const float* bias = buffer<const float>(context_, kBias);
    for (Index r = 0; r < rows; ++r)
      pack_row(sums_ + r * stride_, bias ? bias + first : nullptr, count);
    const Index taps = point_at_taps(taps_, context_, layer_, share, 0, first);
    for (Index t = 0; t < taps; ++t) {
      Index k = 0;
      for (; k + kDepth <= channels; k += kDepth) add_channels<kDepth>(t, k, rows, count);
      for (; k < channels; ++k) add_channels<1>(t, k, rows, count);
    }

    const Clamp clamp(layer_.activation);
    for (Index r = 0; r < rows; ++r) {
      float* target = destinations_.targets[r] + first;
      for_each_vector(count, [&](Index i, Index lanes) ACL_LAMBDA {
        Floats sum = load<Floats>(sums_ + r * stride_ + i);
        if (context_.buffers[kResidual])
          sum += load_first<Floats>(destinations_.addends[r] + first + i, lanes);
        store_first(target + i, clamp(sum), lanes);
      });
      if (layer_.activation.needs_pass()) layer_.activation.apply(target, count);
    }
  }

 private:
  template <int kChannels>
  __attribute__((noinline)) void add_channels(Index tap, Index first, Index rows,
                                              Index count) const {
    const Index step = layer_.bank.channel_stride, stride = stride_;
    const float* const* inputs = indirection_.segment(tap);
    const float* weights = taps_[tap] + first * step;
    float* const all_sums = sums_;

    const auto add = [&](auto vectors, Index column, Index lanes) ACL_LAMBDA {
      constexpr int kWidth = decltype(vectors)::value;
      Floats tile[kChannels][kWidth];
      ACL_UNROLL
      for (int k = 0; k < kChannels; ++k) {
        ACL_UNROLL
        for (int v = 0; v < kWidth; ++v) {
          const float* source = weights + k * step + column + v * kLanes;
          tile[k][v] = load_first<Floats>(source, lanes);
          if (v * kVectorBytes % 64 == 0) __builtin_prefetch(source + kChannels * step, 0, 2);
        }
      }
      for (Index r = 0; r < rows; ++r) {
        float* sums = all_sums + r * stride + column;
        Floats values[kChannels];
        ACL_UNROLL
        for (int k = 0; k < kChannels; ++k) values[k] = splat<Floats>(inputs[r][first + k]);
        ACL_UNROLL
        for (int v = 0; v < kWidth; ++v) {
          Floats sum = load<Floats>(sums + v * kLanes);
          ACL_UNROLL
          for (int k = 0; k < kChannels; ++k) sum = multiply_add(values[k], tile[k][v], sum);
          store(sums + v * kLanes, sum);
        }
      }
    };
    Index column = 0;
    for (; column + kVectors * kLanes <= count; column += kVectors * kLanes)
      add(std::integral_constant<int, kVectors>(), column, kLanes);
    for (; column < count; column += kLanes)
      add(std::integral_constant<int, 1>(), column, count - column);
  }

  const Layer& layer_;
  const Context& context_;
  Index stride_;
  Indirection indirection_;
  Destinations destinations_;
  const float** taps_;
  float* sums_;
};

void conv_few_rows(const FewRowsPlan& plan, Context& context) {
  const FilterBank& bank = plan.layer.bank;
  ACL_ASSERT(bank.groups == 1 && bank.filter_stride == 1 && plan.block_columns % kLanes == 0);
  run_items<FewRowsItem>(plan, context, ceil_div(bank.filters, plan.block_columns));
}
ACL_KERNEL(conv_few_rows);

}  // namespace
}  // namespace acl
