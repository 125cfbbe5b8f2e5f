// The derivatives of roi_pool, which both follow the first maximum of each bin. An item owns some
// channels of one image and takes the rois in order, so sums have the same bits on every run.
#include "kernels/cpu/detection/roi_bins.h"

namespace acl {
namespace {

// The pixel, counted along the rows, of the first maximum in each lane. NaN is the largest.
template <class T>
auto first_maximum(PixelGrid<T> pixels, Range rows, Range columns, Index lanes, Index width) {
  using V = BlockRow<T>;
  using Positions = decltype(V() < V());
  V best = load_first<V>(pixels.at(rows.begin, columns.begin), lanes);
  Positions where = {};
  for (Index y = rows.begin; y < rows.end; ++y) {
    for (Index x = columns.begin; x < columns.end; ++x) {
      const V value = load_first<V>(pixels.at(y, x), lanes);
      const Positions better = ~(value <= best) & (best == best);
      best = better ? value : best;
      where = better ? splat<Positions>((y - rows.begin) * width + x - columns.begin) : where;
    }
  }
  return where;
}

// The tangent copies each maximum's entry of `change`; the adjoint adds `change` to that entry.
template <class T, bool kAdjoint>
void follow_maxima(const RoiPoolPlan& plan, Context& context) {
  const Image &in = plan.features, &out = plan.pooled;
  const T *features = buffer<const T>(context, 0), *change = buffer<const T>(context, 3);
  const Roi* rois = buffer<const Roi>(context, 1);
  T* result = buffer<T>(context, 4);
  const Index block = plan.method == kRows ? 1 : kLanesOf<BlockRow<T>>;
  const Index blocks = ceil_div(in.c, block), area = in.h * in.w;

  const auto follow_block = [&](Index item, void* scratch) {
    const Index image = item / blocks, channel = item % blocks * block;
    const Index lanes = std::min(block, in.c - channel), first = in.at(image, 0, 0, channel);
    Bins bins(plan, buffer<const float>(context, 2), scratch);
    PixelGrid<T> pixels{features + first, in.h_stride, in.w_stride};
    if (plan.method == kStaged) {
      T* staging = reinterpret_cast<T*>(static_cast<Byte*>(scratch) + Bins::scratch_bytes(plan));
      pixels = stage_planes(staging, features + first, in, lanes);
    }
    if (kAdjoint && in.c_stride == 1) {
      for (Index p = 0; p < area; ++p)
        store_first(result + first + p * in.w_stride, BlockRow<T>{}, lanes);
    } else if (kAdjoint) {
      std::fill_n(result + first, lanes * area, T());
    }
    for (Index k = 0; k < out.n; ++k) {
      if (rois[k].owner(in.n, plan.scale) != image) continue;
      bins.place(rois[k]);
      for (Index bin = 0; bin < out.h * out.w; ++bin) {
        const Range rows = bins.rows[bin / out.w], columns = bins.columns[bin % out.w];
        const Index pooled = out.at(k, bin / out.w, bin % out.w, channel);
        if (rows.empty() || columns.empty()) {
          for (Index c = 0; !kAdjoint && c < lanes; ++c) result[pooled + c * out.c_stride] = 0;
          continue;
        }
        const auto where = first_maximum(pixels, rows, columns, lanes, in.w);
        for (Index c = 0; c < lanes; ++c) {
          const Index maximum = in.at(image, rows.begin, columns.begin + where[c], channel + c);
          if (kAdjoint) {
            result[maximum] += change[pooled + c * out.c_stride];
          } else {
            result[pooled + c * out.c_stride] = change[maximum];
          }
        }
      }
    }
  };
  const Index staging_bytes = plan.method == kStaged ? area * sizeof(BlockRow<T>) : 0;
  parallel_for(context, in.n * blocks, Bins::scratch_bytes(plan) + staging_bytes, follow_block);
}

// Buffers, all dense and float32 or float64: features, rois, bin fractions, change;
// result.
void roi_pool_tangent(const RoiPoolPlan& plan, Context& context) {
  (plan.dtype == kFloat32 ? follow_maxima<float, false> : follow_maxima<double, false>)(plan,
                                                                                        context);
}
ACL_KERNEL(roi_pool_tangent);

void roi_pool_adjoint(const RoiPoolPlan& plan, Context& context) {
  (plan.dtype == kFloat32 ? follow_maxima<float, true> : follow_maxima<double, true>)(plan,
                                                                                      context);
}
ACL_KERNEL(roi_pool_adjoint);

}  // namespace
}  // namespace acl
