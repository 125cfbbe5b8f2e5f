// roi_align, on one level of features or several. Vectors run over channels, so planar images are
// transposed first, a block of channels at a time, unless the rois read too little to repay it.
#include <limits>

#include "kernels/cpu/detection/roi_taps.h"
#include "kernels/cpu/simd/bytes.h"

namespace acl {
namespace {

enum Method : Index { kDirect, kStaged, kPlanes };
constexpr int kStaging = kOrder + 1;

struct RoiAlignPlan {
  Sampling sampling;
  DType dtype;  // float32, int8 or uint8
  Index zero_point;
  Method method;
  Index strips_per_item;
};

// Some channels of an image, and what the quantized form needs to know about them.
template <class T>
struct Source {
  const T* first;
  Index h_stride, w_stride, c_stride;
  std::int32_t zero_point;
  const float* multipliers;

  Source from(Index channel) const {
    return {first + channel * c_stride,
            h_stride,
            w_stride,
            c_stride,
            zero_point,
            multipliers ? multipliers + channel : nullptr};
  }
};

// A group is kCount vectors of kWidth channels; a lone vector may have only `lanes` of them.
template <class T, int kWidth, int kCount>
struct Group {
  template <class Lane>
  using V = Vector<Lane, kWidth * sizeof(Lane)>;

  Source<T> source;
  Index lanes;

  template <class Lane>
  ACL_INLINE V<Lane> read(const Lane* first, Index index) const {
    if constexpr (kCount == 1 && kWidth > 1) return load_first<V<Lane>>(first, lanes);
    return load<V<Lane>>(first + index);
  }

  ACL_INLINE V<T> pixel(const T* first, int i) const {
    return read(first, i * (kWidth == 1 ? source.c_stride : kWidth));
  }

  ACL_INLINE void pool(V<T>* means, Slice<Tap<float>> rows, Slice<Tap<float>> columns,
                       Index) const {
    ACL_UNROLL
    for (int i = 0; i < kCount; ++i) means[i] = V<T>{};
    for (const Tap<float> y : rows) {
      const T* row = source.first + y.pixel * source.h_stride;
      for (const Tap<float> x : columns) {
        const V<T> weight = splat<V<T>>(y.weight * x.weight);
        const T* at = row + x.pixel * source.w_stride;
        ACL_UNROLL
        for (int i = 0; i < kCount; ++i) {
          if constexpr (kWidth == 1) {
            means[i] += weight * pixel(at, i);
          } else {
            means[i] = multiply_add(weight, pixel(at, i), means[i]);
          }
        }
      }
    }
  }

  // Each column's sum is rounded to sixteen bits, so that the sum of the columns fits in int32.
  ACL_INLINE void pool(V<T>* means, Slice<Tap<std::int32_t>> rows, Slice<Tap<std::int32_t>> columns,
                       Index zero_point) const {
    using Sums = V<std::int32_t>;
    constexpr int kShift = kWeightBits - 8;
    std::int32_t start = 1 << (kShift - 1);
    for (const auto y : rows) start -= y.weight * source.zero_point;
    Sums sums[kCount] = {};
    for (const auto x : columns) {
      Sums column[kCount];
      ACL_UNROLL
      for (int i = 0; i < kCount; ++i) column[i] = splat<Sums>(start);
      for (const auto y : rows) {
        const T* at = source.first + y.pixel * source.h_stride + x.pixel * source.w_stride;
        ACL_UNROLL
        for (int i = 0; i < kCount; ++i) column[i] += widen_bytes(pixel(at, i)) * y.weight;
      }
      ACL_UNROLL
      for (int i = 0; i < kCount; ++i) sums[i] += (column[i] >> kShift) * x.weight;
    }
    const auto low = splat<V<float>>(std::numeric_limits<T>::min() - zero_point);
    const auto high = splat<V<float>>(std::numeric_limits<T>::max() - zero_point);
    ACL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      auto steps =
          __builtin_convertvector(sums[i], V<float>) * read(source.multipliers, i * kWidth);
      steps = steps > low ? steps : low;
      steps = steps < high ? steps : high;
      // Adding 1.5 * 2^23 rounds to the nearest even integer, and leaves it in the low bits.
      means[i] = low_bytes<T>(Sums(steps + 0x1.8p23f) + std::int32_t(zero_point));
    }
  }
};

template <class T>
class RoiAlign {
  static constexpr bool kIsFloat = std::is_same_v<T, float>;
  using Weight = std::conditional_t<kIsFloat, float, std::int32_t>;
  static constexpr int kMostVectors = kIsFloat ? 8 : 4;
  static constexpr Index kTileBins = 256, kStagedPerItem = 1 << 15, kSide = kLanesOf<BlockRow<T>>;

 public:
  RoiAlign(const RoiAlignPlan& plan, Context& context)
      : plan_(plan),
        out_(plan.sampling.pooled),
        context_(context),
        table_(plan.sampling, context),
        pooled_(buffer<T>(context, kResult)) {}

  void run() const {
    if (plan_.method != kStaged) {
      return each_strip(table_.strips(), 0, [&](Strip strip, void*) {
        const Source<T> source = image(table_.level_of(strip.roi), table_.image_of(strip.roi));
        plan_.method == kDirect ? pool_direct(source, strip) : pool_planes(source, strip);
      });
    }
    for (Index l = 0; l < plan_.sampling.level_count; ++l) {
      const Level& level = plan_.sampling.levels[l];
      for (Index n = 0; n < level.features.n; ++n) {
        const Slice<Index> strips = table_.strips(l, n);
        for (Index c = 0; strips.size() && c < out_.c; c += level.block_channels) {
          const Index channels = std::min(level.block_channels, out_.c - c);
          const Source<T> source = stage(image(l, n).from(c), level.features, channels);
          each_strip(strips, kTileBins * kMostVectors * kLanes * sizeof(T),
                     [&](Strip strip, void* tile) {
                       pool_staged(source, strip, c, channels, static_cast<T*>(tile));
                     });
        }
      }
    }
  }

 private:
  template <class Body>
  void each_strip(Slice<Index> strips, Index scratch_bytes, const Body& body) const {
    const Index grain = plan_.strips_per_item;
    parallel_for(context_, ceil_div(strips.size(), grain), scratch_bytes,
                 [&](Index item, void* scratch) {
                   const Index end = std::min(strips.size(), (item + 1) * grain);
                   for (Index i = item * grain; i < end; ++i) {
                     body(table_.strip(strips.first[i]), scratch);
                   }
                 });
  }

  Source<T> image(Index l, Index n) const {
    const Level& level = plan_.sampling.levels[l];
    const Image& in = level.features;
    return {buffer<const T>(context_, kInputs + l) + in.at(n, 0, 0),
            in.h_stride,
            in.w_stride,
            in.c_stride,
            std::int32_t(level.zero_point),
            kIsFloat ? nullptr : buffer<const float>(context_, kMultipliers) + l * out_.c};
  }

  Source<T> stage(Source<T> planes, const Image& in, Index channels) const {
    T* staging = buffer<T>(context_, kStaging);
    const Index depth = round_up(channels, kSide);
    parallel_ranges(
        context_, in.h, ceil_div(kStagedPerItem, in.w * depth), [&](Index begin, Index end) {
          const Index rows = in.h_stride == in.w ? end - begin : 1;
          for (Index y = begin; y < end; y += rows) {
            for (Index c = 0; c < channels; c += 16) {  // few enough streams for the prefetcher
              transpose_in_order(staging + y * in.w * depth + c, depth,
                                 planes.from(c).first + y * in.h_stride, in.c_stride,
                                 std::min<Index>(16, channels - c), rows * in.w);
            }
          }
        });
    return {staging, in.w * depth, depth, 1, planes.zero_point, planes.multipliers};
  }

  // Pools `count` bins of a roi, from bin `first` on, counting along the rows. Meanwhile as
  // many bytes as they take are fetched from `ahead`, which the caller will write next.
  template <int kWidth, int kCount>
  __attribute__((noinline)) void pool_bins(Group<T, kWidth, kCount> group, Index roi, Index first,
                                           Index count, T* target, Index bin_stride,
                                           const T* ahead = nullptr) const {
    const Taps<Weight> taps = table_[roi];
    const Index step = kWidth == 1 ? out_.c_stride : kWidth, width = out_.w;
    for (Index y = first / width, x = first % width; count-- > 0; target += bin_stride) {
      Vector<T, kWidth * sizeof(T)> means[kCount];
      if (ahead) {
        ACL_UNROLL
        for (int i = 0; i < kCount * kWidth; i += 64 / sizeof(T))
          __builtin_prefetch(ahead + i, 1, 2);
        ahead += kCount * group.lanes;
      }
      group.pool(means, taps.row(y), taps.column(x), plan_.zero_point);
      if constexpr (kCount == 1 && kWidth > 1) {
        store_first(target, means[0], group.lanes);
      } else {
        ACL_UNROLL
        for (int i = 0; i < kCount; ++i) store(target + i * step, means[i]);
      }
      if (++x == width) x = 0, ++y;
    }
  }

  // Calls body(group, first channel, channels) for groups that cover `channels`.
  template <class Body>
  ACL_INLINE static void each_group(const Source<T>& source, Index channels, const Body& body) {
    in_groups<kMostVectors>(0, channels / kLanes, [&](auto count, Index vector) {
      const Index c = vector * kLanes;
      body(Group<T, kLanes, count()>{source.from(c), kLanes}, c, count() * kLanes);
    });
    if (const Index rest = channels % kLanes) {
      body(Group<T, kLanes, 1>{source.from(channels - rest), rest}, channels - rest, rest);
    }
  }

  void pool_direct(const Source<T>& source, Strip strip) const {
    for (Index y = strip.first_row; y < strip.end_row; ++y) {
      each_group(source, out_.c, [&](auto group, Index c, Index) {
        pool_bins(group, strip.roi, y * out_.w, out_.w, pooled_ + out_.at(strip.roi, y, 0, c),
                  out_.w_stride);
      });
    }
  }

  void pool_staged(const Source<T>& source, Strip strip, Index channel, Index channels,
                   T* tile) const {
    each_group(source, channels, [&](auto group, Index c, Index depth) {
      const Index end = strip.end_row * out_.w, stride = round_up(depth, kLanes);
      for (Index bin = strip.first_row * out_.w; bin < end; bin += kTileBins) {
        const Index bins = std::min(kTileBins, end - bin);
        T* planes = pooled_ + out_.at(strip.roi, 0, bin, channel + c);
        pool_bins(group, strip.roi, bin, bins, tile, stride,
                  bins == out_.c_stride ? planes : nullptr);
        transpose_in_order(planes, out_.c_stride, tile, stride, bins, depth);
      }
    });
  }

  void pool_planes(const Source<T>& source, Strip strip) const {
    in_groups<4>(0, out_.c, [&](auto count, Index c) {
      pool_bins(Group<T, 1, count()>{source.from(c), 1}, strip.roi, strip.first_row * out_.w,
                (strip.end_row - strip.first_row) * out_.w,
                pooled_ + out_.at(strip.roi, strip.first_row, 0, c), out_.w_stride);
    });
  }

  const RoiAlignPlan& plan_;
  const Image out_;
  Context& context_;
  const TapTable<Weight> table_;
  T* pooled_;
};

void roi_align(const RoiAlignPlan& plan, Context& context) {
  if (plan.dtype == kFloat32) RoiAlign<float>(plan, context).run();
  if (plan.dtype == kInt8) RoiAlign<std::int8_t>(plan, context).run();
  if (plan.dtype == kUint8) RoiAlign<std::uint8_t>(plan, context).run();
}
ACL_KERNEL(roi_align);

}  // namespace
}  // namespace acl
