// What the kernels on regions of interest share.
#pragma once

#include <cmath>

#include "kernels/cpu/base/transpose.h"

namespace acl {

struct Roi {
  float image, x1, y1, x2, y2;

  // Tested as floats, before any cast. A NaN fails every comparison.
  bool is_usable(Index images, float scale) const {
    const auto near = [scale](float corner) { return std::fabs(corner * scale) <= 0x1p24f; };
    return image >= 0 && image < double(images) && near(x1) && near(y1) && near(x2) && near(y2);
  }

  // Unusable rois still need their rows of zeros, which the work for image 0 writes.
  Index owner(Index images, float scale) const {
    return is_usable(images, scale) ? Index(image) : 0;
  }
};

// Some channels of one image, adjacent in memory at each pixel.
template <class T>
struct PixelGrid {
  const T* first;
  Index h_stride, w_stride;

  const T* at(Index y, Index x) const { return first + y * h_stride + x * w_stride; }
};

// Copies `count` planes into `staging`, so that each pixel's values form kRows BlockRow<T>s.
template <int kRows = 1, class T>
PixelGrid<T> stage_planes(T* staging, const T* planes, const Image& image, Index count) {
  constexpr Index kWidth = kRows * kLanesOf<BlockRow<T>>;
  if (count < kWidth) std::fill_n(staging, image.h * image.w * kWidth, T());
  if (image.h_stride == image.w) {
    transpose_matrix(staging, kWidth, planes, image.c_stride, count, image.h * image.w);
  } else {
    for (Index y = 0; y < image.h; ++y) {
      transpose_matrix(staging + y * image.w * kWidth, kWidth, planes + y * image.h_stride,
                       image.c_stride, count, image.w);
    }
  }
  return {staging, image.w * kWidth, kWidth};
}

}  // namespace acl
