// The plan of roi_pool and its derivatives, and where the bins of a roi lie.
#pragma once

#include "kernels/cpu/detection/roi.h"

namespace acl {

enum RoiPoolMethod : Index {
  kDirect,  // channels are adjacent, and vectors run over them
  kStaged,  // a block of planes is transposed first
  kRows,    // too few channels for either: vectors run along the rows
};

struct RoiPoolPlan {
  Image features, pooled;
  double scale;
  Index is_torchvision;
  DType dtype;
  RoiPoolMethod method;
  Index staged_vectors, rois_per_item;  // 1 or 4 vectors of channels are staged at once
  Byte fill[16];
};

// The bins of one roi at a time, clipped to the image. All arithmetic is float32, in ACL's or
// torchvision's order, because another order moves some edges by a pixel.
class Bins {
 public:
  static Index scratch_bytes(const RoiPoolPlan& plan) {
    return round_up((plan.pooled.h + plan.pooled.w) * sizeof(Range), 64);
  }

  // `fractions` holds p / bins for each edge: the rows', then the columns'.
  Bins(const RoiPoolPlan& plan, const float* fractions, void* scratch)
      : rows(static_cast<Range*>(scratch)),
        columns(rows + plan.pooled.h),
        plan_(plan),
        fractions_(fractions) {}

  void place(const Roi& roi) {
    const Image &in = plan_.features, &out = plan_.pooled;
    if (!roi.is_usable(in.n, plan_.scale)) {
      std::fill_n(rows, out.h + out.w, Range{0, 0});
      return;
    }
    place_axis(rows, out.h, fractions_, roi.y1, roi.y2, in.h);
    place_axis(columns, out.w, fractions_ + out.h + 1, roi.x1, roi.x2, in.w);
  }

  Range *const rows, *const columns;

 private:
  void place_axis(Range* spans, Index bins, const float* fractions, float first, float last,
                  Index length) const {
    const float scale = plan_.scale, start = std::round(first * scale);
    const auto pixel = [&](float edge) {
      return std::clamp<Index>(Index(start) + Index(edge), 0, length);
    };
    if (plan_.is_torchvision) {
      const float size = std::max(std::round(last * scale) - start + 1, 1.f) / float(bins);
      for (Index p = 0; p < bins; ++p) {
        spans[p] = {pixel(float(p) * size), pixel(std::ceil(float(p + 1) * size))};
      }
    } else {
      const float extent = std::max(std::round((last - first) * scale), 1.f);
      for (Index p = 0; p < bins; ++p) {
        spans[p] = {pixel(fractions[p] * extent), pixel(fractions[p + 1] * extent)};
      }
    }
  }

  const RoiPoolPlan& plan_;
  const float* fractions_;
};

}  // namespace acl
