// Depthwise convolution with any window. The weights are used as they are, unpacked.
#include "kernels/cpu/conv/depthwise.h"

namespace acl {
namespace {

struct DepthwisePlan {
  Layer layer;
  PhaseGrid phases;
  Index rows_per_item;
};

// One row of outputs of one phase.
struct OutputRow {
  const Layer& layer;
  const Context& context;
  const Phase &rows, &columns;
  Index image, y;
  Range taps;  // the rows of the window that lie inside the image
  // The same for its planes: how many there are, and the input plane and the tap of the first.
  Index planes, first_plane, first_plane_tap;
  Lookahead& lookahead;
};

template <class Row, bool kEdge>
__attribute__((noinline)) void convolve_strip(const OutputRow& at, Index x, Index count,
                                              Index step) {
  const Layer& layer = at.layer;
  ACL_ASSERT(0 < count && count <= kStrip && (kEdge || count == kStrip));
  ACL_ASSERT(layer.input.c == layer.output.c && layer.input.c_stride == 1 &&
             layer.output.c_stride == 1);
  const Image in = layer.input;
  const Phase rows = at.rows, columns = at.columns;
  const Range taps = at.taps;
  const float *biases = buffer<const float>(at.context, kBias),
              *residual = buffer<const float>(at.context, kResidual);
  const float* image = buffer<const float>(at.context, kInput) + in.at(at.first_plane, 0, 0);
  const float* weights =
      buffer<const float>(at.context, kWeights) +
      layer.bank.at(0, at.first_plane_tap * layer.planes.window_rows + rows.tap(0), columns.tap(0),
                    0, 0);
  const Index weight_row = rows.tap_step * layer.bank.h_stride,
              weight_step = columns.tap_step * layer.bank.w_stride;
  const Index planes = at.planes, plane_step = layer.planes.phase.dilation * in.n_stride,
              weight_plane =
                  layer.planes.phase.tap_step * layer.planes.window_rows * layer.bank.h_stride;
  float* output = buffer<float>(at.context, kOutput) +
                  layer.output.at(at.image, rows.output(at.y), columns.output(x));
  if (residual) residual += layer.residual.at(at.image, rows.output(at.y), columns.output(x));
  const Index output_step = columns.output_step * layer.output.w_stride;
  const Index residual_step = columns.output_step * layer.residual.w_stride;
  const Index first_y = rows.input(at.y, 0), row_taps = Row::taps > 1 ? Row::taps : columns.taps;
  if (Row::taps > 1) step = 1;
  const Clamp clamp(layer.activation);
  const FilterScales scales = filter_scales(at.context, 0);
  constexpr Index kLines = ceil_div(kStrip * kVectorBytes, 64);
  const Index input_lines = kLines * rows.stride * columns.stride;
  Lookahead ahead = at.lookahead;

  for_each_vector(in.c, [&](Index c, Index lanes) ACL_LAMBDA {
    ahead.input.fetch(input_lines), ahead.output.fetch(kLines), ahead.residual.fetch(kLines);
    Floats sums[kStrip];
    const Floats bias = biases ? load_first<Floats>(biases + c, lanes) : Floats{};
    ACL_UNROLL
    for (int i = 0; i < kStrip; ++i) sums[i] = bias;
    for (Index tz = 0; tz < planes; ++tz) {
      for (Index ty = taps.begin; ty < taps.end; ++ty) {
        const float* line =
            image + tz * plane_step + (first_y + ty * rows.dilation) * in.h_stride + c;
        const float* own = weights + tz * weight_plane + ty * weight_row + c;
        for (Index tx = 0; tx < row_taps; tx += Row::taps) {
          Floats row[Row::taps];
          ACL_UNROLL
          for (int t = 0; t < Row::taps; ++t)
            row[t] = load_first<Floats>(own + (tx + t) * weight_step, lanes);
          Row::template sweep<kEdge>(line, columns.input(x, tx), step, in.w_stride, in.w, lanes,
                                     [&](int i, int t, Floats value) ACL_LAMBDA {
                                       sums[i] = multiply_add(value, row[t], sums[i]);
                                     });
        }
      }
    }
    if (scales.scale) {
      const auto scale = scales.load(c, lanes);
      ACL_UNROLL
      for (int i = 0; i < kStrip; ++i) sums[i] = scale(sums[i]);
    }
    ACL_UNROLL
    for (int i = 0; i < kStrip; ++i) {
      if (kEdge && i >= count) break;
      if (residual) sums[i] += load_first<Floats>(residual + i * residual_step + c, lanes);
      store_first(output + i * output_step + c, clamp(sums[i]), lanes);
    }
  });
  at.lookahead = ahead;
  for (Index i = 0; layer.activation.needs_pass() && i < count; ++i)
    layer.activation.apply(output + i * output_step, in.c);
}

void depthwise(const DepthwisePlan& plan, Context& context) {
  const Phase* phases = buffer<const Phase>(context, kPhases);
  const Image &in = plan.layer.input, &out = plan.layer.output;
  parallel_ranges(context, out.n * out.h, plan.rows_per_item, [&](Index begin, Index end) {
    for (Index row = begin; row < end; ++row) {
      const Phase& rows = phases[row % out.h % plan.phases.rows];
      const Index y = row % out.h / plan.phases.rows;
      Lookahead lookahead = look_past(plan.layer.streams, context, row, out.n * out.h);
      const Planes& planes = plan.layer.planes;
      const Index image = row / out.h;
      const Range deep = planes.phase.taps_inside(planes.place(image), planes.inputs);
      const Index first_plane = deep.empty() ? 0 : planes.input(image, deep.begin);
      for (Index phase = 0; phase < plan.phases.columns; ++phase) {
        const Phase& columns = phases[plan.phases.rows + phase];
        const OutputRow at{plan.layer,
                           context,
                           rows,
                           columns,
                           planes.output(image),
                           y,
                           rows.taps_inside(y, in.h),
                           deep.size(),
                           first_plane,
                           planes.phase.tap(deep.empty() ? 0 : deep.begin),
                           lookahead};
        with_window_row(columns, [&](auto window, Index step) {
          for_each_strip(columns, in.w, [&](Index x, Index count, auto is_edge) {
            convolve_strip<decltype(window), decltype(is_edge)::value>(at, x, count, step);
          });
        });
      }
    }
  });
}
ACL_KERNEL(depthwise);

}  // namespace
}  // namespace acl
