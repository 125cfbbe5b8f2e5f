// grid_sample and crop_and_resize, and their gradient in the images.
#include "kernels/cpu/sampling/warp.h"

#include "kernels/cpu/simd/integer.h"

namespace acl {
namespace {

struct WarpPlan {
  Warp warp;
  Index takes_bytes, prefetches, rows_per_item;
};

using Four = Vector<float, 16>;

ACL_INLINE Four read_four(const float* values) { return load<Four>(values); }

ACL_INLINE Four read_four(const Byte* values) {
#if defined(__AVX2__)
  return _mm_cvtepi32_ps(_mm_cvtepu8_epi32(_mm_cvtsi32_si128(load<std::int32_t>(values))));
#else
  return Four{float(values[0]), float(values[1]), float(values[2]), float(values[3])};
#endif
}

ACL_INLINE Floats read_vector(const float* values, Index lanes) {
  return load_first<Floats>(values, lanes);
}

ACL_INLINE Floats read_vector(const Byte* values, Index lanes) {
  return __builtin_convertvector(load_as_ints(values, lanes), Floats);
}

// Reads the samples of one `Placed`, each with kTaps.
template <class T, int kTaps>
class Reader {
 public:
  Reader(const Warp& warp, const Placer& placer, const Placed& placed, const T* image)
      : in_(warp.images), out_(warp.samples), placer_(placer), placed_(placed), image_(image) {}

  void read(float* target, Index count) const {
    const bool is_interleaved = in_.c_stride == 1 && out_.c_stride == 1;
    if (!is_interleaved || in_.c == 1) {
      read_planes(target, count);
    } else if (in_.c <= 4) {
      read_short_pixels(target, count);
    } else {
      read_long_pixels(target, count);
    }
  }

  // A slanted row of samples crosses the image's rows, where no hardware prefetcher follows it.
  // Inlined, since GCC drops the call of a function that only prefetches.
  ACL_INLINE void prefetch(Index count) const {
    const Index planes = in_.c_stride == 1 ? 1 : in_.c;
    for (Index c = 0; c < planes && planes <= 4; ++c) {
      for (Index i = 0; i < count; i += 4) {
        const T* first = image_ + c * in_.c_stride + std::max(placed_.offsets[i], 0);
        __builtin_prefetch(first);
        if (kTaps == 4 && in_.h > 1) __builtin_prefetch(first + in_.h_stride);
      }
    }
  }

 private:
  // The weighted sum for a sample that is away from the edges.
  template <class Read>
  ACL_INLINE auto sum_inner(const T* first, Index i, const Read& read) const {
    if constexpr (kTaps == 1) {
      return read(first);
    } else {
      const T* lower = first + in_.h_stride;
      const auto& weights = placed_.weights;
      return (weights[0][i] * read(first) + weights[1][i] * read(first + in_.w_stride)) +
             (weights[2][i] * read(lower) + weights[3][i] * read(lower + in_.w_stride));
    }
  }

  __attribute__((noinline)) void read_near_edge(float* target, Index i) const {
    for (Index c = 0; c < in_.c; ++c) target[c * out_.c_stride] = placed_.starts[i];
    placer_.for_each_tap(placed_, i, [&](Index, Index offset, float weight) ACL_LAMBDA {
      for (Index c = 0; c < in_.c; ++c)
        target[c * out_.c_stride] += weight * image_[offset + c * in_.c_stride];
    });
  }

  // Each sample's two rows of taps are a vector, and four of those are added up together.
  void read_planes(float* target, Index count) const {
    const Reader self = *this;  // out of reach of the stores
    ACL_ASSERT(in_.w_stride == 1 || in_.w == 1);
    const auto at = [&](Index i) ACL_LAMBDA { return std::max(placed_.offsets[i], 0); };
    const bool has_inner = in_.h > 1 && in_.w > 1;
    for (Index c = 0; has_inner && c < in_.c; ++c) {
      const T* plane = image_ + c * in_.c_stride;
      float* row = target + c * out_.c_stride;
      Index i = 0;
      for (; kTaps == 4 && std::is_same_v<T, float> && i + 4 <= count; i += 4) {
        Four sum = {};
        ACL_UNROLL
        for (int line = 0; line < 2; ++line) {
          const T* values = plane + line * self.in_.h_stride;
          const auto two = [&](Index j) ACL_LAMBDA {
            return Four(Vector<std::uint64_t, 16>{load<std::uint64_t>(values + at(j)),
                                                  load<std::uint64_t>(values + at(j + 1))});
          };
          const Four a = two(i), b = two(i + 2);
          sum += Four{a[0], a[2], b[0], b[2]} * load<Four>(placed_.weights[2 * line] + i) +
                 Four{a[1], a[3], b[1], b[3]} * load<Four>(placed_.weights[2 * line + 1] + i);
        }
        store(row + i, sum);
      }
      for (; i < count; ++i)
        row[i] = self.sum_inner(plane + at(i), i, [](const T* value) { return float(*value); });
    }
    for (Index i = 0; i < count; ++i) {
      if (placed_.offsets[i] < 0) read_near_edge(target + i, i);
    }
  }

  // A store may spill into the next sample, which is written afterwards.
  void read_short_pixels(float* target, Index count) const {
    const Reader self = *this;
    for (Index i = 0; i < count; ++i, target += self.in_.c) {
      const Index offset = self.placed_.offsets[i];
      if (offset < 0) {
        read_near_edge(target, i);
        continue;
      }
      const Four sum = self.sum_inner(self.image_ + offset, i,
                                      [](const T* values) ACL_LAMBDA { return read_four(values); });
      i + 1 < count ? store(target, sum) : store_first(target, sum, self.in_.c);
    }
  }

  void read_long_pixels(float* target, Index count) const {
    const Reader self = *this;
    for (Index i = 0; i < count; ++i, target += self.in_.c) {
      const Index offset = placed_.offsets[i];
      for_each_vector(self.in_.c, [&](Index c, Index lanes) ACL_LAMBDA {
        const auto read = [=](const T* values)
                              ACL_LAMBDA { return read_vector(values + c, lanes); };
        Floats sum = splat<Floats>(placed_.starts[i]);
        if (offset >= 0) {
          sum = self.sum_inner(image_ + offset, i, read);
        } else {
          placer_.for_each_tap(placed_, i, [&](Index, Index at, float weight) ACL_LAMBDA {
            sum += weight * read(image_ + at);
          });
        }
        store_first(target + c, sum, lanes);
      });
    }
  }

  const Image in_, out_;
  const Placer& placer_;
  const Placed& placed_;
  const T* image_;
};

template <class T, int kTaps>
void warp_rows(const WarpPlan& plan, Context& context) {
  const Warp& warp = plan.warp;
  const Image& out = warp.samples;
  const Placer placer(warp, context);
  constexpr Index kMost = Placed::kMost;
  parallel_ranges(context, out.n * out.h, plan.rows_per_item, [&](Index begin, Index end) {
    Placed placed[2];
    for (Index row = begin; row < end; ++row) {
      const Index sample = row / out.h, y = row % out.h;
      const T* image = buffer<const T>(context, kWarpSource) +
                       warp.images.at(std::max<Index>(placer.image_of(sample), 0), 0, 0);
      const auto reader = [&](Index x) {
        return Reader<T, kTaps>(warp, placer, placed[x / kMost % 2], image);
      };
      // Samples are placed one step before they are read, while their pixels are on the way.
      for (Index x = 0; x < out.w + kMost; x += kMost) {
        if (x < out.w) {
          const Range columns{x, std::min(out.w, x + kMost)};
          placer.place(placed[x / kMost % 2], sample, y, columns);
          if (plan.prefetches) reader(x).prefetch(columns.size());
        }
        if (const Index last = x - kMost; last >= 0)
          reader(last).read(buffer<float>(context, kWarpTarget) + out.at(sample, y, last),
                            std::min(kMost, out.w - last));
      }
    }
  });
}

void warp(const WarpPlan& plan, Context& context) {
  const bool is_nearest = plan.warp.is_nearest;
  (plan.takes_bytes ? (is_nearest ? warp_rows<Byte, 1> : warp_rows<Byte, 4>)
                    : (is_nearest ? warp_rows<float, 1> : warp_rows<float, 4>))(plan, context);
}
ACL_KERNEL(warp);

struct WarpAdjointPlan {
  Warp warp;
  Index bands;
};

// An item is a band of one image's rows. It adds up the samples in order, whatever the threads.
void warp_adjoint(const WarpAdjointPlan& plan, Context& context) {
  const Warp& warp = plan.warp;
  const Image &in = warp.images, &out = warp.samples;
  const Placer placer(warp, context);
  const bool is_interleaved = in.c_stride == 1 && out.c_stride == 1 && in.c > 4;
  parallel_for(context, in.n * plan.bands, 0, [&](Index item, void*) {
    const Index image = item / plan.bands;
    const Range band = piece_of(in.h, plan.bands, item % plan.bands);
    float* sums = buffer<float>(context, kWarpTarget) + in.at(image, 0, 0);
    const Index planes = in.h_stride == in.w * in.c ? 1 : in.c;
    for (Index c = 0; c < planes; ++c)
      std::fill_n(sums + c * in.c_stride + band.begin * in.h_stride, band.size() * in.h_stride,
                  0.f);
    const auto add = [&](float* pixel, const float* change, float weight) ACL_LAMBDA {
      for (Index c = 0; !is_interleaved && c < in.c; ++c)
        pixel[c * in.c_stride] += weight * change[c * out.c_stride];
      for_each_vector(is_interleaved ? in.c : 0, [&](Index c, Index lanes) ACL_LAMBDA {
        const Floats term = weight * load_first<Floats>(change + c, lanes);
        store_first(pixel + c, load_first<Floats>(pixel + c, lanes) + term, lanes);
      });
    };
    Placed placed;
    const Range samples = warp.is_crop ? Range{0, out.n} : Range{image, image + 1};
    for (Index sample = samples.begin; sample < samples.end; ++sample) {
      for (Index y = 0; y < out.h && placer.image_of(sample) == image; ++y) {
        for_each_chunk({0, out.w}, Placed::kMost, [&](Range columns) {
          placer.place(placed, sample, y, columns);
          for (Index i = 0; i < columns.size(); ++i) {
            const float* change =
                buffer<const float>(context, kWarpSource) + out.at(sample, y, columns.begin + i);
            placer.for_each_tap(placed, i, [&](Index row, Index at, float weight) ACL_LAMBDA {
              if (row >= band.begin && row < band.end) add(sums + at, change, weight);
            });
          }
        });
      }
    }
  });
}
ACL_KERNEL(warp_adjoint);

}  // namespace
}  // namespace acl
