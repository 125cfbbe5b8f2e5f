// The gradient of a depthwise convolution in its weights.
#include "kernels/cpu/conv/depthwise.h"
#include "kernels/cpu/conv/slabs.h"

namespace acl {
namespace {

struct DepthwiseAdjointPlan {
  Image input;  // the cotangent and the gradient are dense
  Planes planes;
  Index slabs;
};

// Adds one strip's terms to `gradient`, which is [window row][window column][channel].
template <class Row, bool kEdge>
__attribute__((noinline)) void add_strip(float* gradient, const float* image, const Image in,
                                         const float* cotangent, const Phase rows,
                                         const Phase columns, Index y, Index x, Index count,
                                         Index step) {
  const Range taps = rows.taps_inside(y, in.h);
  if (Row::taps > 1) step = 1;
  for_each_vector(in.c, [&](Index c, Index lanes) ACL_LAMBDA {
    Floats changes[kStrip];
    ACL_UNROLL
    for (int i = 0; i < kStrip; ++i) {
      changes[i] = kEdge && i >= count ? Floats{}
                                       : load_first<Floats>(cotangent + (x + i) * in.c + c, lanes);
    }
    for (Index ty = taps.begin; ty < taps.end; ++ty) {
      for (Index tx = 0; tx < columns.taps; tx += Row::taps) {
        Floats sums[Row::taps] = {};
        Row::template sweep<kEdge>(image + rows.input(y, ty) * in.h_stride + c,
                                   columns.input(x, tx), step, in.w_stride, in.w, lanes,
                                   [&](int i, int t, Floats value) ACL_LAMBDA {
                                     if (!kEdge || i < count)
                                       sums[t] = multiply_add(value, changes[i], sums[t]);
                                   });
        ACL_UNROLL
        for (int t = 0; t < Row::taps; ++t) {
          float* sum = gradient + (ty * columns.taps + tx + t) * in.c + c;
          store_first(sum, load_first<Floats>(sum, lanes) + sums[t], lanes);
        }
      }
    }
  });
}

void depthwise_weight_adjoint(const DepthwiseAdjointPlan& plan, Context& context) {
  const Phase* phases = buffer<const Phase>(context, kWindowPhases);
  const Phase &rows = phases[0], &columns = phases[1];
  const Image& in = plan.input;
  const Index plane_size = rows.taps * columns.taps * in.c,
              size = plan.planes.phase.taps * plane_size;
  parallel_ranges(context, plan.slabs, 1, [&](Index slab, Index) {
    float* gradient = slab_sum(context, slab, size);
    std::fill_n(gradient, size, 0.f);
    const Range mine = piece_of(plan.planes.images(in) * rows.outputs, plan.slabs, slab);
    for (Index row = mine.begin; row < mine.end; ++row) {
      const float* cotangent =
          buffer<const float>(context, kCotangent) + row * columns.outputs * in.c;
      for (Index tz = 0; tz < plan.planes.phase.taps; ++tz) {
        const Index plane = plan.planes.input(row / rows.outputs, tz);
        if (plane < 0) continue;
        const float* image = buffer<const float>(context, kImages) + in.at(plane, 0, 0);
        with_window_row(columns, [&](auto window, Index step) {
          for_each_strip(columns, in.w, [&](Index x, Index count, auto is_edge) {
            add_strip<decltype(window), decltype(is_edge)::value>(
                gradient + tz * plane_size, image, in, cotangent, rows, columns, row % rows.outputs,
                x, count, step);
          });
        });
      }
    }
  });
  add_slabs(context, plan.slabs, size);
}
ACL_KERNEL(depthwise_weight_adjoint);

}  // namespace
}  // namespace acl
