// Places the samples of grid_sample and crop_and_resize; ops/sampling/warp.py defines them. A
// vector of neighbouring samples is placed at once, and the pixels are then read one sample at a
// time.
#pragma once

#include <limits>

#include "kernels/cpu/base/kernel.h"
#include "kernels/cpu/simd/vector.h"

namespace acl {

enum Padding : Index { kZeros, kBorder, kReflection };

struct WarpAxis {
  Index length, gives_slope;
  double scale, shift, per_period;
};

struct Warp {
  Image images, samples;
  WarpAxis rows, columns;
  Padding padding;
  Index is_nearest, is_crop;
  double fill;
};

// The adjoint has the samples' cotangent first, and the images' last.
enum WarpBuffer { kWarpSource, kPlaces, kWarpTarget };

// Some samples of one row. Each has four *taps*, in the order of their pixels; nearest has one.
struct Placed {
  static constexpr int kMost = 64;

  alignas(64) std::int32_t y[kMost], x[kMost];  // of the first tap
  alignas(64) std::int32_t offsets[kMost];      // of that in its image; -1 if a tap is near an edge
  alignas(64) float weights[4][kMost], starts[kMost];
};

class Placer {
 public:
  Placer(const Warp& warp, const Context& context)
      : warp_(warp), places_(buffer<const float>(context, kPlaces)) {}

  // The image that is read for this one of the samples', or -1.
  Index image_of(Index sample) const {
    if (!warp_.is_crop) return sample;
    const float image = *roi(sample);
    return image >= 0 && image < warp_.images.n ? Index(image) : -1;
  }

  void place(Placed& placed, Index sample, Index row, Range columns) const {
    const Image &in = warp_.images, &out = warp_.samples;
    const Axis vertical(warp_.rows), horizontal(warp_.columns);
    for (Index i = 0; i < columns.size(); i += kLanes) {
      const Index first = columns.begin + i, count = columns.size() - i;
      Floats down, across;
      if (warp_.is_crop) {
        down = splat<Floats>(image_of(sample) < 0 ? kNan : roi(sample)[1 + row]);
        across = load_first<Floats>(roi(sample) + 1 + out.h + first, count);
      } else {
        const float* pairs = places_ + 2 * ((sample * out.h + row) * out.w + first);
        const Floats a = load_first<Floats>(pairs, 2 * count);
        const Floats b =
            2 * count > kLanes ? load_first<Floats>(pairs + kLanes, 2 * count - kLanes) : Floats{};
        across = every_other<0>(a, b, std::make_index_sequence<kLanes>());
        down = every_other<1>(a, b, std::make_index_sequence<kLanes>());
      }
      const Taps y = taps(vertical, down), x = taps(horizontal, across);
      store(placed.y + i, y.first), store(placed.x + i, x.first);
      ACL_UNROLL
      for (int tap = 0; tap < 4; ++tap)
        store(placed.weights[tap] + i, y.weights[tap / 2] * x.weights[tap % 2]);
      store(placed.starts + i,
            (down == down) & (across == across) ? Floats{} : splat<Floats>(warp_.fill));
      // Short pixels are read as four values, which must not run past the image's last row.
      const int height = in.h, width = in.w;
      const Ints is_inner =
          (y.first >= 0) & (y.first < height - 1) & (x.first >= 0) &
          (x.first < (y.first == height - 2 ? splat<Ints>(width - 4) : splat<Ints>(width - 1)));
      const Ints offsets =
          (y.first & is_inner) * int(in.h_stride) + (x.first & is_inner) * int(in.w_stride);
      store(placed.offsets + i, offsets | ~is_inner);
    }
  }

  // Calls visit(row, offset in the image, weight) for each of a sample's taps that exists.
  template <class Visit>
  ACL_INLINE void for_each_tap(const Placed& placed, Index i, const Visit& visit) const {
    const Image& in = warp_.images;
    for (int tap = 0; tap < (warp_.is_nearest ? 1 : 4); ++tap) {
      const Index y = placed.y[i] + tap / 2, x = placed.x[i] + tap % 2;
      if (y >= 0 && y < in.h && x >= 0 && x < in.w)
        visit(y, y * in.h_stride + x * in.w_stride, placed.weights[tap][i]);
    }
  }

 private:
  static constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

  struct Axis {
    float last, scale, shift, per_period;
    bool gives_slope;

    explicit Axis(const WarpAxis& axis)
        : last(axis.length - 1),
          scale(axis.scale),
          shift(axis.shift),
          per_period(axis.per_period),
          gives_slope(axis.gives_slope) {}
  };

  struct Taps {
    Ints first;
    Floats weights[2];
  };

  template <int kFirst, std::size_t... kLane>
  ACL_INLINE static Floats every_other(Floats a, Floats b, std::index_sequence<kLane...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, (2 * kLane + kFirst)...);
#else
    return __builtin_shuffle(a, b, Ints{(2 * kLane + kFirst)...});
#endif
  }

  ACL_INLINE static Floats magnitude(Floats x) { return Floats(Ints(x) & 0x7FFFFFFF); }

  // With ties to even. Floats from 2^23 on are whole already.
  ACL_INLINE static Floats nearest(Floats x) {
    const Floats rounder = x < 0 ? splat<Floats>(-0x1p23f) : splat<Floats>(0x1p23f);
    return magnitude(x) < 0x1p23f ? x + rounder - rounder : x;
  }

  ACL_INLINE static Floats floor(Floats x) {
    const Floats whole = nearest(x);
    return whole > x ? whole - 1 : whole;
  }

  const float* roi(Index sample) const {
    return places_ + sample * (1 + warp_.samples.h + warp_.samples.w);
  }

  ACL_INLINE Taps taps(const Axis& axis, Floats at) const {
    Floats slope = splat<Floats>(axis.scale);
    if (!warp_.is_crop) at = (at + 1) * axis.scale + axis.shift;
    if (warp_.padding == kReflection && axis.scale != 0) {
      const float period = 4 * axis.scale;
      const Floats distance = magnitude(at - axis.shift);
      const Floats rest = distance - floor(distance * axis.per_period) * period;
      slope = (at < axis.shift) != (rest > period / 2) ? -slope : slope;
      const Floats forth = magnitude(rest), back = magnitude(period - rest);
      at = (forth < back ? forth : back) + axis.shift;
    }
    if (warp_.padding != kZeros) {
      slope = (at > 0) & (at < axis.last) ? slope : Floats{};
      at = clamp_keeping_nan(at, Floats{}, splat<Floats>(axis.last));
    }
    at = (at > -2) & (at < axis.last + 2) ? at : splat<Floats>(-2);
    const Floats first = warp_.is_nearest ? nearest(at) : floor(at), past = at - first;
    const Ints index = __builtin_convertvector(first, Ints);
    if (warp_.is_nearest) return {index, {splat<Floats>(1), Floats{}}};
    return axis.gives_slope ? Taps{index, {-slope, slope}} : Taps{index, {1 - past, past}};
  }

  const Warp& warp_;
  const float* places_;
};

}  // namespace acl
