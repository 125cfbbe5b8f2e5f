// A dense layer with few rows and weights that are not packed, as when decoding one token. Reading
// the weights takes all of the time, so they are read once, in order, where they lie. An item is
// some columns of the result, whose sums wait in the first-level cache.
#include "kernels/cpu/conv/conv.h"

namespace acl {
namespace {

constexpr int kDepth = 4;                       // rows of the weights that are read side by side
constexpr int kVectors = kVectorRegisters / 8;  // of each, so that they fill half of the registers

struct FewRowsPlan {
  Layer layer;
  Index item_columns;  // whole vectors
};

class FewRowsItem {
 public:
  FewRowsItem(const FewRowsPlan& plan, const Context& context, Range columns, float* sums)
      : layer_(plan.layer),
        context_(context),
        columns_(columns),
        stride_(plan.item_columns),
        sums_(sums) {}

  void run() {
    const Index rows = layer_.output.w, channels = layer_.bank.channels;
    const float *bias = buffer<const float>(context_, kBias),
                *residual = buffer<const float>(context_, kResidual);
    for (Index r = 0; r < rows; ++r) {
      for_each_vector(columns_.size(), [&](Index i, Index lanes) ACL_LAMBDA {
        store(sums_ + r * stride_ + i,
              bias ? load_first<Floats>(bias + columns_.begin + i, lanes) : Floats{});
      });
    }
    Index k = 0;
    for (; k + kDepth <= channels; k += kDepth) add_channels<kDepth>(k);
    for (; k < channels; ++k) add_channels<1>(k);

    const Clamp clamp(layer_.activation);
    for (Index r = 0; r < rows; ++r) {
      float* target = buffer<float>(context_, kOutput) + layer_.output.at(0, 0, r, columns_.begin);
      const Index addend = layer_.residual.at(0, 0, r, columns_.begin);
      for_each_vector(columns_.size(), [&](Index i, Index lanes) ACL_LAMBDA {
        Floats sum = load<Floats>(sums_ + r * stride_ + i);
        if (residual) sum += load_first<Floats>(residual + addend + i, lanes);
        store_first(target + i, clamp(sum), lanes);
      });
      if (layer_.activation.needs_pass()) layer_.activation.apply(target, columns_.size());
    }
  }

 private:
  template <int kChannels>
  __attribute__((noinline)) void add_channels(Index first) const {
    const Index rows = layer_.output.w, row_step = layer_.input.w_stride;
    const Index step = layer_.bank.channel_stride, stride = stride_, count = columns_.size();
    const float* inputs = buffer<const float>(context_, kInput) + layer_.input.at(0, 0, 0, first);
    const float* weights =
        buffer<const float>(context_, kWeights) + layer_.bank.at(0, 0, 0, first, columns_.begin);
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
        for (int k = 0; k < kChannels; ++k) values[k] = splat<Floats>(inputs[r * row_step + k]);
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
  Range columns_;
  Index stride_;
  float* sums_;
};

void conv_few_rows(const FewRowsPlan& plan, Context& context) {
  const Layer& layer = plan.layer;
  ACL_ASSERT(layer.bank.h * layer.bank.w * layer.bank.groups == 1 && layer.bank.filter_stride == 1);
  ACL_ASSERT(layer.output.n * layer.output.h == 1 && plan.item_columns % kLanes == 0);
  const Index filters = layer.bank.filters, width = plan.item_columns;
  parallel_for(context, ceil_div(filters, width), layer.output.w * width * sizeof(float),
               [&](Index item, void* scratch) {
                 const Range columns{item * width, std::min(filters, (item + 1) * width)};
                 FewRowsItem(plan, context, columns, static_cast<float*>(scratch)).run();
               });
}
ACL_KERNEL(conv_few_rows);

}  // namespace
}  // namespace acl
