// 8-bit depthwise convolution with any window. Each lane is one channel. The weights come less
// their zero points, as the first int16 of a pair whose second is zero.
#include "kernels/cpu/depthwise.h"
#include "kernels/cpu/int8_stage.h"

namespace acl {
namespace {

struct Int8DepthwisePlan {
  Int8Layer layer;
  Index row_phases, column_phases, rows_per_item;
};

// Stored values that load as their distances from the zero point.
template <bool kSigned>
struct Line {
  const Byte* data;
  Ints zero_point;

  ACL_INLINE Line operator+(Index offset) const { return {data + offset, zero_point}; }
  ACL_INLINE friend Ints load_channels(const Line& line, Index lanes) {
    return load_as_ints<kSigned>(line.data, lanes) - line.zero_point;
  }
};

// One block of channels of one row of outputs of one phase.
struct BlockRow {
  const Int8Layer& layer;
  const Phase &rows, &columns;
  const Byte* image;
  const std::int32_t* weights;
  const Ints* bias;
  Index channels, y;
  Range taps;  // the rows of the window that lie inside the image
};

template <Dot kDot, bool kSigned, class Row, bool kEdge>
__attribute__((noinline)) void sum_strip(const BlockRow& at, Index x, Index step, Ints* out) {
  const Image in = at.layer.input;
  const Phase rows = at.rows, columns = at.columns;
  const Range taps = at.taps;
  const Index weight_row = rows.tap_step * at.layer.filter.h_stride;
  const Index weight_step = columns.tap_step * at.layer.filter.w_stride;
  const Index first_y = rows.input(at.y, 0), row_taps = Row::taps > 1 ? Row::taps : columns.taps;
  const Line<kSigned> image{at.image, splat<Ints>(at.layer.encoding.zero_point - 128 * kSigned)};
  if (Row::taps > 1) step = 1;

  for_each_vector(at.channels, [&](Index c, Index lanes) ACL_LAMBDA {
    Ints sums[kStrip];
    ACL_UNROLL
    for (int i = 0; i < kStrip; ++i) sums[i] = at.bias[c / kLanes];
    for (Index ty = taps.begin; ty < taps.end; ++ty) {
      const Line<kSigned> line = image + ((first_y + ty * rows.dilation) * in.h_stride + c);
      for (Index tx = 0; tx < row_taps; tx += Row::taps) {
        Ints row[Row::taps];
        ACL_UNROLL
        for (int t = 0; t < Row::taps; ++t)
          row[t] =
              load_first<Ints>(at.weights + ty * weight_row + (tx + t) * weight_step + c, lanes);
        Row::template sweep<kEdge>(line, columns.input(x, tx), step, in.w_stride, in.w, lanes,
                                   [&](int i, int t, Ints value) ACL_LAMBDA {
                                     sums[i] = dot_add<kDot>(sums[i], value, row[t]);
                                   });
      }
    }
    ACL_UNROLL
    for (int i = 0; i < kStrip; ++i) out[i * kBlockVectors + c / kLanes] = sums[i];
  });
}

template <Dot kDot, bool kSigned>
void convolve_row(const Int8Layer& layer, const Context& context, const Phase& rows,
                  const Phase& columns, Index image, Index y) {
  const Image& in = layer.input;
  const Byte* pixel = buffer<const Byte>(context, kInput) + in.at(image, 0, 0);
  const std::int32_t* weights = buffer<const std::int32_t>(context, kWeights) +
                                layer.filter.at(0, rows.tap(0), columns.tap(0), 0, 0);
  Byte* targets[kStrip];
  const Byte* addends[kStrip];
  const Pixels pixels{targets, addends};
  Ints sums[kStrip * kBlockVectors];
  for (Index c = 0; c < in.c; c += kBlockColumns) {
    const Index channels = std::min<Index>(kBlockColumns, in.c - c);
    const Finisher finish(layer.stage, context, c, channels);
    const BlockRow at{layer,     rows,        columns,
                      pixel + c, weights + c, finish.bias(),
                      channels,  y,           rows.taps_inside(y, in.h)};
    with_window_row(columns, [&](auto window, Index step) {
      for_each_strip(columns, in.w, [&](Index x, Index count, auto is_edge) {
        pixels.point(layer, context, image, rows.output(y), columns.output(x), columns.output_step,
                     count);
        sum_strip<kDot, kSigned, decltype(window), decltype(is_edge)::value>(at, x, step, sums);
        finish(sums, pixels, count);
      });
    });
  }
}

void int8_depthwise(const Int8DepthwisePlan& plan, Context& context) {
  constexpr Dot kBest = kLastDot > kVnniPairs ? kVnniPairs : kPairs;
  const Int8Layer& layer = plan.layer;
  const bool is_signed = layer.encoding.flip;
  auto* convolve = is_signed ? convolve_row<kPairs, true> : convolve_row<kPairs, false>;
  if (layer.dot == kBest)
    convolve = is_signed ? convolve_row<kBest, true> : convolve_row<kBest, false>;

  const Phase* phases = buffer<const Phase>(context, kPhases);
  const Image& out = layer.output;
  parallel_ranges(context, out.n * out.h, plan.rows_per_item, [&](Index begin, Index end) {
    for (Index row = begin; row < end; ++row) {
      const Index image = row / out.h, y = row % out.h;
      for (Index phase = 0; phase < plan.column_phases; ++phase) {
        convolve(layer, context, phases[y % plan.row_phases], phases[plan.row_phases + phase],
                 image, y / plan.row_phases);
      }
    }
  });
}
ACL_KERNEL(int8_depthwise);

}  // namespace
}  // namespace acl
