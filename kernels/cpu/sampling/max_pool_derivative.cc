// The derivatives of max pooling. Both find each window's first maximum again, which costs less
// than storing indices: the tangent reads there, and the adjoint adds there.
//
// `max_pool_scatter` is the adjoint with the rule of `lax.reduce_window`. It scans a window, with
// padding as minus infinity, and moves on to each value unless the one that it holds is as large.
// That differs from the first maximum only beside a NaN, and where all are minus infinity.
#include "kernels/cpu/base/transpose.h"

namespace acl {
namespace {

// A window's taps along one axis are [first, end). Those in [0, pixels) are not padding.
struct Span {
  Index first, end, pixels;
};

struct Sweep {
  Index inputs, outputs, window, stride, before, after;

  Index begin(Index output) const { return std::clamp<Index>(output * stride - before, 0, inputs); }
  Index end(Index output) const {
    return std::clamp<Index>(output * stride - before + window, 0, inputs);
  }
  Span span(Index output) const {
    const Index first = output * stride - before - begin(output);
    return {first, first + window, end(output) - begin(output)};
  }
};

// The tensors are dense [images, rows, columns, channels]. With `staged`, channels is one, and a
// vector's worth of images is transposed into channels. An item is a band of output rows.
struct DerivativePlan {
  Index images, channels;
  Sweep rows, columns;
  Index staged, band_rows, band_inputs, block_channels;
};

// The rows that one item deals with. Neighbouring bands share the windows at their border, and
// each adds only to the input rows that it owns.
struct Band {
  Index first_output, end_output, first_input, end_input, first_owned, end_owned;
};

// Rows [first_row, ...) of an image whose pixels are `pitch` floats apart.
template <class T>
struct Rows {
  T* data;
  Index first_row, width, pitch;

  T* at(Index y, Index x) const { return data + ((y - first_row) * width + x) * pitch; }
};

template <bool kAdjoint, bool kScans = false>
class Derivative {
  using Large = std::conditional_t<kAdjoint, float, const float>;  // shaped like the image
  using Small = std::conditional_t<kAdjoint, const float, float>;  // shaped like the maxima

 public:
  // Buffers: image, tangent or cotangent; result.
  static void run(const DerivativePlan& plan, Context& context) {
    const Sweep &rows = plan.rows, &columns = plan.columns;
    const Index group = plan.staged ? kLanes : 1, bands = ceil_div(rows.outputs, plan.band_rows);
    const Index blocks = ceil_div(plan.channels, plan.block_channels);
    const Index large_size = rows.inputs * columns.inputs * plan.channels;
    const Index small_size = rows.outputs * columns.outputs * plan.channels;
    const Index staged_pixels = 2 * plan.band_inputs * columns.inputs +
                                (plan.band_rows + rows.window / rows.stride) * columns.outputs;
    const Index items = ceil_div(plan.images, group) * blocks * bands;
    parallel_for(
        context, items, plan.staged * staged_pixels * kVectorBytes, [&](Index item, void* scratch) {
          const Index image = item / bands / blocks * group;
          const Index channel = item / bands % blocks * plan.block_channels;
          const Derivative self{plan, band(plan, item % bands)};
          const float* x = buffer<const float>(context, 0) + image * large_size + channel;
          Large* large = buffer<Large>(context, kAdjoint ? 2 : 1) + image * large_size + channel;
          Small* small = buffer<Small>(context, kAdjoint ? 1 : 2) + image * small_size + channel;
          if (plan.staged) {
            return self.staged(x, large, small, std::min(group, plan.images - image),
                               static_cast<float*>(scratch));
          }
          self.over_channels({x, 0, columns.inputs, plan.channels},
                             {large, 0, columns.inputs, plan.channels},
                             {small, 0, columns.outputs, plan.channels},
                             std::min(plan.block_channels, plan.channels - channel));
        });
  }

  const DerivativePlan& plan_;
  Band band_;

 private:
  static Band band(const DerivativePlan& plan, Index index) {
    const Sweep& rows = plan.rows;
    const Index own = index * plan.band_rows, end = std::min(rows.outputs, own + plan.band_rows);
    const Index first = kAdjoint ? std::max<Index>(0, own - (rows.window - 1) / rows.stride) : own;
    return {first,
            end,
            rows.begin(first),
            rows.end(end - 1),
            rows.begin(own),
            end == rows.outputs ? rows.inputs : rows.begin(end)};
  }

  void staged(const float* x, Large* large, Small* small, Index images, float* scratch) const {
    const Index width = plan_.columns.inputs, outputs = plan_.columns.outputs;
    const Index large_size = plan_.rows.inputs * width, small_size = plan_.rows.outputs * outputs;
    const Index first = band_.first_input, pixels = (band_.end_input - first) * width;
    const Index maxima = (band_.end_output - band_.first_output) * outputs;
    float* large_copy = scratch + plan_.band_inputs * width * kLanes;
    float* small_copy = large_copy + plan_.band_inputs * width * kLanes;
    small += band_.first_output * outputs;
    transpose_matrix(scratch, kLanes, x + first * width, large_size, images, pixels);
    if constexpr (kAdjoint) {
      transpose_matrix(small_copy, kLanes, small, small_size, images, maxima);
    } else {
      transpose_matrix(large_copy, kLanes, large + first * width, large_size, images, pixels);
    }
    const Rows<Large> large_rows{large_copy, first, width, kLanes};
    over_channels({scratch, first, width, kLanes}, large_rows,
                  {small_copy, band_.first_output, outputs, kLanes}, kLanes);
    if constexpr (kAdjoint) {
      transpose_matrix(large + band_.first_owned * width, large_size,
                       large_rows.at(band_.first_owned, 0), kLanes,
                       (band_.end_owned - band_.first_owned) * width, images);
    } else {
      transpose_matrix(small, small_size, small_copy, kLanes, maxima, images);
    }
  }

  void over_channels(Rows<const float> x, Rows<Large> large, Rows<Small> small,
                     Index channels) const {
    const Sweep rows = plan_.rows, columns = plan_.columns;
    const Index row_step = x.width * x.pitch, whole = channels & -kLanes;
    Index cleared = band_.first_owned;
    for (Index y = band_.first_output; y < band_.end_output; ++y) {
      const Index top = rows.begin(y), height = rows.end(y) - top;
      cleared = clear(large, cleared, std::min(top + height, band_.end_owned), channels);
      const Index from = band_.first_owned - top, to = band_.end_owned - top;
      const bool is_owned = !kAdjoint || (from <= 0 && to >= height);
      for (Index column = 0; column < columns.outputs; ++column) {
        const Index left = columns.begin(column), width = columns.end(column) - left;
        const Window window{x.at(top, left), large.at(top, left), small.at(y, column), row_step,
                            x.pitch};
        const auto any = [&](Index channel, Index count) ACL_LAMBDA {
          if constexpr (kScans) {
            window.scan(channel, count, rows.span(y), columns.span(column), from, to);
          } else {
            window.any(channel, count, height, width, from, to);
          }
        };
        const bool is_plain =
            is_owned && (!kScans || (height == rows.window && width == columns.window));
        if (is_plain && height == 3 && width == 3) {
          for (Index i = 0; i < whole; i += kLanes) window.template square<3>(i);
        } else if (is_plain && height == 2 && width == 2) {
          for (Index i = 0; i < whole; i += kLanes) window.template square<2>(i);
        } else {
          for (Index i = 0; i < whole; i += kLanes) any(i, kLanes);
        }
        if (whole < channels) any(whole, channels - whole);
      }
    }
    clear(large, cleared, band_.end_owned, channels);
  }

  // Zeroes the adjoint's rows just before they are added to, so that they are still in cache.
  static Index clear(Rows<Large> large, Index begin, Index end, Index channels) {
    if constexpr (kAdjoint) {
      const Index pixels = std::max<Index>(end - begin, 0) * large.width;
      const bool is_dense = channels == large.pitch;
      for (Index i = 0; i < (is_dense ? 1 : pixels); ++i) {
        std::fill_n(large.at(begin, i), is_dense ? pixels * channels : channels, 0.0f);
      }
    }
    return std::max(begin, end);
  }

  struct Window {
    const float* x;
    Large* large;
    Small* small;
    Index row_step, column_step;

    // What is left of the cotangent is zero once the first maximum has taken it.
    ACL_INLINE static Floats share(Floats value, Floats best, Floats& left) {
      const Floats taken = value == best ? left : value != value ? left : 0;
      left = Floats(Ints(left) ^ Ints(taken));
      return taken;
    }

    ACL_INLINE static Floats chosen(Floats value, Floats best, Floats tangent, Floats later) {
      return value == best ? tangent : value != value ? tangent : later;
    }

    template <int kSide>
    ACL_INLINE void square(Index channel) const {
      constexpr int kTaps = kSide * kSide;
      const auto at = [&](int k) {
        return channel + k / kSide * row_step + k % kSide * column_step;
      };
      Floats values[kTaps], best = load<Floats>(x + channel);
      if constexpr (kScans) {
        Ints stays[kTaps] = {};
        ACL_UNROLL
        for (int k = 1; k < kTaps; ++k) {
          const Floats value = load<Floats>(x + at(k));
          stays[k] = best >= value;
          best = stays[k] ? best : value;
        }
        Ints left = Ints(load<Floats>(small + channel));
        ACL_UNROLL
        for (int k = kTaps - 1; k >= 0; --k) {
          store(large + at(k), load<Floats>(large + at(k)) + Floats(left & ~stays[k]));
          left &= stays[k];
        }
        return;
      }
      ACL_UNROLL
      for (int k = 0; k < kTaps; ++k) {
        values[k] = load<Floats>(x + at(k));
        best = max_keeping_nan(best, values[k]);
      }
      if constexpr (kAdjoint) {
        Floats left = load<Floats>(small + channel);
        ACL_UNROLL
        for (int k = 0; k < kTaps; ++k) {
          store(large + at(k), load<Floats>(large + at(k)) + share(values[k], best, left));
        }
      } else {
        Floats found = {};
        ACL_UNROLL
        for (int k = kTaps - 1; k >= 0; --k) {
          found = chosen(values[k], best, load<Floats>(large + at(k)), found);
        }
        store(small + channel, found);
      }
    }

    ACL_INLINE void scan(Index channel, Index count, Span down, Span across, Index from,
                         Index to) const {
      const auto read = [count](const float* source) { return load_first<Floats>(source, count); };
      const auto at = [&](Index y, Index i) { return channel + y * row_step + i * column_step; };
      const auto code = [&](Index y, Index i) { return splat<Ints>(y * across.pixels + i); };
      Floats best = splat<Floats>(__builtin_nanf(""));
      Ints found = {};
      for (Index y = down.first; y < down.end; ++y) {
        for (Index i = across.first; i < across.end; ++i) {
          const bool is_pixel = y >= 0 && y < down.pixels && i >= 0 && i < across.pixels;
          const Floats value = is_pixel ? read(x + at(y, i)) : splat<Floats>(-__builtin_inff());
          const Ints stays = best >= value;
          best = stays ? best : value;
          found = stays ? found : is_pixel ? code(y, i) : splat<Ints>(-1);
        }
      }
      const Floats change = read(small + channel);
      for (Index y = std::max<Index>(from, 0); y < std::min(to, down.pixels); ++y) {
        for (Index i = 0; i < across.pixels; ++i) {
          const Floats taken = found == code(y, i) ? change : Floats{};
          store_first(large + at(y, i), read(large + at(y, i)) + taken, count);
        }
      }
    }

    // The adjoint adds only to the window's rows [from, to).
    ACL_INLINE void any(Index channel, Index count, Index height, Index width, Index from,
                        Index to) const {
      const auto each_tap = [&](const auto& body) {
        for (Index y = 0; y < height; ++y) {
          for (Index i = 0; i < width; ++i) body(y, channel + y * row_step + i * column_step);
        }
      };
      const auto read = [count](const float* source) { return load_first<Floats>(source, count); };
      Floats best = splat<Floats>(-__builtin_inff());
      each_tap([&](Index, Index at) { best = max_keeping_nan(best, read(x + at)); });
      if constexpr (kAdjoint) {
        Floats left = read(small + channel);
        each_tap([&](Index y, Index at) {
          const Floats taken = share(read(x + at), best, left);
          if (y >= from && y < to) store_first(large + at, read(large + at) + taken, count);
        });
      } else {
        const Index last = 2 * channel + (height - 1) * row_step + (width - 1) * column_step;
        Floats found = {};
        each_tap([&](Index, Index at) {
          found = chosen(read(x + last - at), best, read(large + last - at), found);
        });
        store_first(small + channel, found, count);
      }
    }
  };
};

void max_pool_tangent(const DerivativePlan& plan, Context& context) {
  Derivative<false>::run(plan, context);
}
ACL_KERNEL(max_pool_tangent);

void max_pool_adjoint(const DerivativePlan& plan, Context& context) {
  Derivative<true>::run(plan, context);
}
ACL_KERNEL(max_pool_adjoint);

void max_pool_scatter(const DerivativePlan& plan, Context& context) {
  Derivative<true, true>::run(plan, context);
}
ACL_KERNEL(max_pool_scatter);

}  // namespace
}  // namespace acl
