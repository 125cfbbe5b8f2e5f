// roi_pool: the maximum over each bin of each roi, for every real dtype.
#include <limits>

#include "kernels/cpu/detection/roi_bins.h"

namespace acl {
namespace {

// An order maps stored values to keys whose maximum is the wanted one, and keys back to values.
// Dtypes of one width share an order, and so one copy of the kernel.
template <class T>
struct FloatOrder {
  using Stored = T;
  template <class V>
  ACL_INLINE V key(V value) const {
    return value;
  }
  template <class V>
  ACL_INLINE V value(V key) const {
    return key;
  }
};

// Unsigned integers compare as signed ones once their top bit is flipped.
template <class T>
struct IntegerOrder {
  using Stored = T;
  T flip;

  explicit IntegerOrder(bool is_unsigned) : flip(is_unsigned ? std::numeric_limits<T>::min() : 0) {}
  template <class V>
  ACL_INLINE V key(V value) const {
    return value ^ flip;
  }
  template <class V>
  ACL_INLINE V value(V key) const {
    return key ^ flip;
  }
};

// Sixteen-bit floats compare as integers once the negative ones are flipped.
struct HalfOrder {
  using Stored = std::int16_t;
  std::int16_t infinity;

  template <class V>
  ACL_INLINE V key(V bits) const {
    const V magnitude = bits & 0x7fff;
    return magnitude > infinity ? magnitude : value(bits);
  }
  template <class V>
  ACL_INLINE V value(V key) const {
    return key ^ ((key >> 15) & 0x7fff);
  }
};

template <class Order>
class RoiPool {
  using T = typename Order::Stored;
  using Wide = Vector<T, kVectorBytes>;
  static constexpr Index kWide = kLanesOf<Wide>, kBlock = kLanesOf<BlockRow<T>>;

 public:
  RoiPool(const RoiPoolPlan& plan, Context& context, Order order)
      : order_(order),
        plan_(plan),
        in_(plan.features),
        out_(plan.pooled),
        context_(context),
        features_(buffer<const T>(context, 0)),
        rois_(buffer<const Roi>(context, 1)),
        pooled_(buffer<T>(context, 3)),
        fill_(load<T>(plan.fill)) {}

  void run() const {
    const Index groups = ceil_div(out_.n, plan_.rois_per_item);
    const Index width = plan_.staged_vectors * kBlock, blocks = ceil_div(in_.c, width);
    const bool staged = plan_.method == kStaged;
    const Index bins_bytes = Bins::scratch_bytes(plan_);
    const Index values = staged ? (in_.h * in_.w + out_.h * out_.w) * width : kStrip + kWide;
    const auto pool_group = [&](Index item, void* scratch) {
      Bins bins(plan_, buffer<const float>(context_, 2), scratch);
      T* spare = reinterpret_cast<T*>(static_cast<Byte*>(scratch) + bins_bytes);
      const Index first = item % groups * plan_.rois_per_item;
      const Range rois{first, std::min(out_.n, first + plan_.rois_per_item)};
      if (staged) {
        const Index image = item / groups / blocks, channel = item / groups % blocks * width;
        return plan_.staged_vectors == 4 ? pool_staged<4>(bins, rois, image, channel, spare)
                                         : pool_staged<1>(bins, rois, image, channel, spare);
      }
      for (Index k = rois.begin; k < rois.end; ++k) {
        bins.place(rois_[k]);
        const T* image = features_ + in_.at(rois_[k].owner(in_.n, plan_.scale), 0, 0);
        plan_.method == kDirect ? pool_direct(bins, image, k) : pool_rows(bins, image, k, spare);
      }
    };
    parallel_for(context_, groups * (staged ? in_.n * blocks : 1), bins_bytes + values * sizeof(T),
                 pool_group);
  }

 private:
  static constexpr Index kStrip = 4096;  // elements of a row whose column maxima are held at once

  // Pools kCount vectors of channels, of which the last holds `lanes`.
  template <class V, int kCount>
  ACL_INLINE void pool_bin(T* target, PixelGrid<T> pixels, Range rows, Range columns,
                           Index lanes) const {
    const auto keys = [lanes, order = order_](const T* pixel, int i) {
      return order.key(kCount > 1 ? load<V>(pixel + i * kLanesOf<V>) : load_first<V>(pixel, lanes));
    };
    V best[kCount];
    if (rows.empty() || columns.empty()) {
      std::fill_n(best, kCount, splat<V>(fill_));
    } else {
      for (int i = 0; i < kCount; ++i) best[i] = keys(pixels.at(rows.begin, columns.begin), i);
      for (Index y = rows.begin; y < rows.end; ++y) {
        for (Index x = columns.begin; x < columns.end; ++x) {
          for (int i = 0; i < kCount; ++i)
            best[i] = max_keeping_nan(best[i], keys(pixels.at(y, x), i));
        }
      }
      for (V& key : best) key = order_.value(key);
    }
    for (int i = 0; i < kCount; ++i) store_first(target + i * kLanesOf<V>, best[i], lanes);
  }

  void pool_direct(const Bins& bins, const T* image, Index k) const {
    for (Index y = 0; y < out_.h; ++y) {
      for (Index x = 0; x < out_.w; ++x) {
        T* target = pooled_ + out_.at(k, y, x);
        for (Index c = 0; c < in_.c;) {
          const PixelGrid<T> pixels{image + c, in_.h_stride, in_.w_stride};
          if (c + 4 * kWide <= in_.c) {
            pool_bin<Wide, 4>(target + c, pixels, bins.rows[y], bins.columns[x], kWide);
            c += 4 * kWide;
          } else {
            pool_bin<Wide, 1>(target + c, pixels, bins.rows[y], bins.columns[x], in_.c - c);
            c += kWide;
          }
        }
      }
    }
  }

  template <int kCount>
  void pool_staged(Bins& bins, Range rois, Index image, Index channel, T* spare) const {
    constexpr Index kWidth = kCount * kBlock;
    const Index count = std::min(kWidth, in_.c - channel);
    T* maxima = spare + in_.h * in_.w * kWidth;
    PixelGrid<T> pixels{};
    for (Index k = rois.begin; k < rois.end; ++k) {
      if (rois_[k].owner(in_.n, plan_.scale) != image) continue;
      if (!pixels.first)
        pixels = stage_planes<kCount>(spare, features_ + in_.at(image, 0, 0, channel), in_, count);
      bins.place(rois_[k]);
      for (Index y = 0; y < out_.h; ++y) {
        for (Index x = 0; x < out_.w; ++x) {
          pool_bin<BlockRow<T>, kCount>(maxima + (y * out_.w + x) * kWidth,
                                        {pixels.first, pixels.h_stride, kWidth}, bins.rows[y],
                                        bins.columns[x], kBlock);
        }
      }
      transpose_in_order(pooled_ + out_.at(k, 0, 0, channel), out_.c_stride, maxima, kWidth,
                         out_.h * out_.w, count);
    }
  }

  // Takes the maximum of each column of a row of bins with vectors, then goes across with scalars.
  void pool_rows(const Bins& bins, const T* image, Index k, T* strip) const {
    const Index channels = in_.c_stride == 1 && out_.c_stride == 1 ? in_.c : 1;
    const Index reach = std::max<Index>(1, (kStrip - channels) / in_.w_stride);
    const Index last_column = bins.columns[out_.w - 1].end;
    for (Index plane = 0; plane < in_.c; plane += channels) {
      const PixelGrid<T> pixels{image + plane * in_.c_stride, in_.h_stride, in_.w_stride};
      for (Index y = 0; y < out_.h; ++y) {
        Range held{0, 0};  // the columns in the strip
        for (Index x = 0; x < out_.w; ++x) {
          T* target = pooled_ + out_.at(k, y, x, plane);
          const Range columns = bins.columns[x];
          const bool empty = bins.rows[y].empty() || columns.empty();
          for (Index at = columns.begin; !empty && at < columns.end;) {
            if (at < held.begin || at >= held.end) {
              held = {at, std::min(last_column, at + reach)};
              column_maxima(strip, pixels, bins.rows[y], held, channels);
            }
            const Index count = std::min(columns.end, held.end) - at;
            for (Index c = 0; c < channels; ++c) {
              const T* key = strip + (at - held.begin) * in_.w_stride + c;
              T best = at == columns.begin ? *key : target[c];
              for (Index i = 0; i < count; ++i) best = max_keeping_nan(best, key[i * in_.w_stride]);
              target[c] = best;
            }
            at += count;
          }
          for (Index c = 0; c < channels; ++c) target[c] = empty ? fill_ : order_.value(target[c]);
        }
      }
    }
  }

  void column_maxima(T* strip, PixelGrid<T> pixels, Range rows, Range columns,
                     Index channels) const {
    const Index count = (columns.end - columns.begin - 1) * pixels.w_stride + channels;
    for (Index y = rows.begin; y < rows.end; ++y) {
      const T* row = pixels.at(y, columns.begin);
      for (Index i = 0; i < count; i += kWide) {
        const Wide key = order_.key(load_first<Wide>(row + i, count - i));
        store(strip + i, y == rows.begin ? key : max_keeping_nan(load<Wide>(strip + i), key));
      }
    }
  }

  const Order order_;
  const RoiPoolPlan& plan_;
  const Image in_, out_;
  Context& context_;
  const T* features_;
  const Roi* rois_;
  T* pooled_;
  T fill_;
};

// Buffers: features, rois, bin fractions; maxima.
void roi_pool(const RoiPoolPlan& plan, Context& context) {
  const auto run = [&](auto order) { RoiPool(plan, context, order).run(); };
  switch (plan.dtype) {
    case kFloat16:
      return run(HalfOrder{0x7c00});
    case kBfloat16:
      return run(HalfOrder{0x7f80});
    case kFloat32:
      return run(FloatOrder<float>());
    case kFloat64:
      return run(FloatOrder<double>());
    case kInt8:
    case kUint8:
      return run(IntegerOrder<std::int8_t>(plan.dtype == kUint8));
    case kInt16:
    case kUint16:
      return run(IntegerOrder<std::int16_t>(plan.dtype == kUint16));
    case kInt32:
    case kUint32:
      return run(IntegerOrder<std::int32_t>(plan.dtype == kUint32));
    case kInt64:
    case kUint64:
      return run(IntegerOrder<std::int64_t>(plan.dtype == kUint64));
  }
}
ACL_KERNEL(roi_pool);

}  // namespace
}  // namespace acl
