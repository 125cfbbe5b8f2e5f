// Convolution of one channel with one filter, such as a blur or a long filter over a signal.
// Vectors run along a row. An item is a stretch of one output row, or for the gradient in the
// weights, one tap.
#include "kernels/cpu/conv/conv.h"
#include "kernels/cpu/conv/slabs.h"

namespace acl {
namespace {

constexpr int kVectors = 8;  // of sums, enough to hide the latency of a multiply-add
constexpr Index kTile = kVectors * kLanes;

struct OneChannelPlan {
  Layer layer;
  Index item_columns, items_per_piece;
};

// Adds one row of the window to `count` sums. Both `sums` and `line` have whole vectors.
void add_taps(float* sums, Index count, const float* line, const float* weights, Index weight_step,
              const Phase& columns) {
  const Index taps = columns.taps, dilation = columns.dilation;
  for (Index x = 0; x < count; x += kTile) {
    with_constant<1, kVectors>(ceil_div(std::min(kTile, count - x), kLanes), [&](auto vectors) {
      constexpr int kCount = decltype(vectors)::value;
      Floats tile[kCount];
      ACL_UNROLL
      for (int v = 0; v < kCount; ++v) tile[v] = load<Floats>(sums + x + v * kLanes);
      for (Index t = 0; t < taps; ++t) {
        const Floats weight = splat<Floats>(weights[t * weight_step]);
        const float* values = line + x + t * dilation;
        ACL_UNROLL
        for (int v = 0; v < kCount; ++v)
          tile[v] = multiply_add(load<Floats>(values + v * kLanes), weight, tile[v]);
      }
      ACL_UNROLL
      for (int v = 0; v < kCount; ++v) store(sums + x + v * kLanes, tile[v]);
    });
  }
}

// Computes `outputs` of one row. `line` has room for the inputs of a row of their windows.
void convolve_stretch(const Layer& layer, const Context& context, Index image, Index y,
                      Range outputs, float* sums, float* line) {
  const Phase &rows = buffer<const Phase>(context, kPhases)[0], &columns = (&rows)[1];
  const float *bias = buffer<const float>(context, kBias),
              *residual = buffer<const float>(context, kResidual);
  const Index count = outputs.size(), whole = round_up(count, kLanes);
  const Index first = columns.input(outputs.begin, 0);
  const Index length = whole + (columns.taps - 1) * columns.dilation;
  const Index begin = std::clamp<Index>(-first, 0, length);
  const Index end = std::clamp(layer.input.w - first, begin, length);
  std::fill_n(sums, whole, bias ? *bias : 0.f);
  std::fill(line, line + begin, 0.f);
  std::fill(line + end, line + length, 0.f);

  const Range taps = rows.taps_inside(y, layer.input.h);
  for (Index t = taps.begin; t < taps.end; ++t) {
    const Index start = layer.input.at(image, rows.input(y, t), first + begin);
    if (begin < end)
      std::copy_n(buffer<const float>(context, kInput) + start, end - begin, line + begin);
    add_taps(sums, count, line,
             buffer<const float>(context, kWeights) + layer.bank.at(0, t, 0, 0, 0),
             layer.bank.w_stride, columns);
  }

  float* target = buffer<float>(context, kOutput) + layer.output.at(image, y, outputs.begin);
  const Index addend = layer.residual.at(image, y, outputs.begin);
  const Clamp clamp(layer.activation);
  for_each_vector(count, [&](Index x, Index lanes) ACL_LAMBDA {
    Floats sum = load<Floats>(sums + x);
    if (residual) sum += load_first<Floats>(residual + addend + x, lanes);
    store_first(target + x, clamp(sum), lanes);
  });
  if (layer.activation.needs_pass()) layer.activation.apply(target, count);
}

void conv_one_channel(const OneChannelPlan& plan, Context& context) {
  const Image& out = plan.layer.output;
  const Phase& columns = buffer<const Phase>(context, kPhases)[1];
  ACL_ASSERT(plan.layer.input.w_stride == 1 && out.w_stride == 1 && columns.stride == 1);
  ACL_ASSERT(plan.item_columns % kLanes == 0);
  const Index width = plan.item_columns, per_row = ceil_div(out.w, width);
  const Index items = out.n * out.h * per_row, pieces = ceil_div(items, plan.items_per_piece);
  const Index floats = 2 * width + (columns.taps - 1) * columns.dilation;
  parallel_for(context, pieces, floats * sizeof(float), [&](Index piece, void* scratch) {
    float* sums = static_cast<float*>(scratch);
    const Range mine = piece_of(items, pieces, piece);
    for (Index item = mine.begin; item < mine.end; ++item) {
      const Index row = item / per_row, x = item % per_row * width;
      convolve_stretch(plan.layer, context, row / out.h, row % out.h,
                       {x, std::min(out.w, x + width)}, sums, sums + width);
    }
  });
}
ACL_KERNEL(conv_one_channel);

struct OneChannelAdjointPlan {
  Image input;  // the cotangent and the gradient are dense
  Index taps_per_piece;
};

// The gradient of one tap: the sum of the products of the cotangent and the input under that tap.
float sum_products(const Image& in, const Context& context, Index tap_y, Index tap_x) {
  const Phase &rows = buffer<const Phase>(context, kWindowPhases)[0], &columns = (&rows)[1];
  const Range ys = rows.inside(tap_y, in.h), xs = columns.inside(tap_x, in.w);
  constexpr int kSums = 4;  // two loads for each product leave no use for more
  Floats sums[kSums] = {};
  for (Index image = 0; image < in.n && !xs.empty(); ++image) {
    for (Index y = ys.begin; y < ys.end; ++y) {
      const float* values = buffer<const float>(context, kImages) +
                            in.at(image, rows.input(y, tap_y), columns.input(xs.begin, tap_x));
      const float* changes = buffer<const float>(context, kCotangent) +
                             (image * rows.outputs + y) * columns.outputs + xs.begin;
      const auto add = [&](Floats& sum, Index x, Index lanes) ACL_LAMBDA {
        sum = multiply_add(load_first<Floats>(values + x, lanes),
                           load_first<Floats>(changes + x, lanes), sum);
      };
      Index x = 0;
      for (; x + kSums * kLanes <= xs.size(); x += kSums * kLanes) {
        ACL_UNROLL
        for (int v = 0; v < kSums; ++v) add(sums[v], x + v * kLanes, kLanes);
      }
      for (; x < xs.size(); x += kLanes) add(sums[0], x, xs.size() - x);
    }
  }
  for (int v = 1; v < kSums; ++v) sums[0] += sums[v];
  fold<1>(sums, kAdd);
  return sums[0][0];
}

void one_channel_weight_adjoint(const OneChannelAdjointPlan& plan, Context& context) {
  const Phase &rows = buffer<const Phase>(context, kWindowPhases)[0], &columns = (&rows)[1];
  ACL_ASSERT(plan.input.w_stride == 1 && columns.stride == 1);
  float* gradient = slab_sum(context, 0, rows.taps * columns.taps);
  parallel_ranges(
      context, rows.taps * columns.taps, plan.taps_per_piece, [&](Index begin, Index end) {
        for (Index tap = begin; tap < end; ++tap)
          gradient[tap] = sum_products(plan.input, context, tap / columns.taps, tap % columns.taps);
      });
}
ACL_KERNEL(one_channel_weight_adjoint);

}  // namespace
}  // namespace acl
