// Maxima with their indices, and pixels that move by indices; see ops/sampling/indexed.py. Images
// are dense and channels-last.
#include <limits>

#include "kernels/cpu/base/kernel.h"
#include "kernels/cpu/simd/vector.h"

namespace acl {
namespace {

struct MaximaPlan {
  Image images, pooled;
  Index row_gap, column_gap, rows_per_item;
};

struct Window {
  std::int32_t first, count;
};

// Buffers: images; the windows of the rows, and of the columns; maxima; indices.
void indexed_max_pool(const MaximaPlan& plan, Context& context) {
  const Image &in = plan.images, &out = plan.pooled;
  const auto pool_row = [&](Index image, Index row) {
    const Window down = buffer<const Window>(context, 1)[row];
    for (Index column = 0; column < out.w; ++column) {
      const Window across = buffer<const Window>(context, 2)[column];
      const std::int32_t corner =
          down.count && across.count ? down.first * in.w + across.first : -1;
      for_each_vector(in.c, [&](Index channel, Index lanes) ACL_LAMBDA {
        const float* values = buffer<const float>(context, 0) + in.at(image, 0, 0, channel);
        Floats best = splat<Floats>(-std::numeric_limits<float>::infinity());
        Ints place = splat<Ints>(corner);
        for (Index i = 0; i < down.count; ++i) {
          for (Index j = 0; j < across.count; ++j) {
            const Index pixel = corner + i * plan.row_gap * in.w + j * plan.column_gap;
            const Floats value = load_first<Floats>(values + pixel * in.c, lanes);
            const Ints is_better = (value > best) | (value != value);
            best = is_better ? value : best, place = is_better ? splat<Ints>(pixel) : place;
          }
        }
        const Index at = out.at(image, row, column, channel);
        store_first(buffer<float>(context, 3) + at, best, lanes);
        store_first(buffer<std::int32_t>(context, 4) + at, place, lanes);
      });
    }
  };
  parallel_ranges(context, out.n * out.h, plan.rows_per_item, [&](Index begin, Index end) {
    for (Index row = begin; row < end; ++row) pool_row(row / out.h, row % out.h);
  });
}
ACL_KERNEL(indexed_max_pool);

// Each channel of each image has so many `indices`, into so many `pixels` of another.
struct Indexing {
  Index images, channels, indices, pixels;

  bool exists(std::int32_t pixel) const { return pixel >= 0 && pixel < pixels; }
};

struct TakePlan {
  Indexing shape;
  Index bytes, per_item;
  Byte fill[8];
};

template <class T>
void take_units(const TakePlan& plan, Context& context) {
  const Indexing shape = plan.shape;
  const T fill = load<T>(plan.fill);
  parallel_ranges(context, shape.images * shape.indices, plan.per_item, [=](Index row, Index end) {
    const auto* indices = buffer<const std::int32_t>(context, 1) + row * shape.channels;
    T* taken = buffer<T>(context, 2) + row * shape.channels;
    for (Index image = row / shape.indices; row < end; ++image) {
      const T* values = buffer<const T>(context, 0) + image * shape.pixels * shape.channels;
      for (const Index last = std::min(end, (image + 1) * shape.indices); row < last; ++row) {
        for (Index c = 0; c < shape.channels; ++c, ++indices) {
          const bool exists = shape.exists(*indices);
          const T value = values[exists * Index(*indices) * shape.channels + c];
          *taken++ = T(value * exists + fill * !exists);  // a branch could not be predicted
        }
      }
    }
  });
}

// Buffers: images; indices; what is taken.
void take_pixels(const TakePlan& plan, Context& context) {
  (plan.bytes == 1   ? take_units<std::uint8_t>
   : plan.bytes == 2 ? take_units<std::uint16_t>
   : plan.bytes == 4 ? take_units<std::uint32_t>
                     : take_units<std::uint64_t>)(plan, context);
}
ACL_KERNEL(take_pixels);

struct ScatterPlan {
  Indexing shape;
  Index channel_pieces, per_item;
};

// Starts each value of the result as `start`. Then calls put(value, the index's offset, its number
// within the channel) for each index that names it, in order.
template <class T, class Put>
void scatter(const ScatterPlan& plan, Context& context, const std::int32_t* indices, T* result,
             T start, const Put& put) {
  const Indexing shape = plan.shape;
  const Index parts = shape.images * plan.channel_pieces;
  parallel_ranges(context, parts, plan.per_item, [&](Index part, Index end) {
    for (; part < end; ++part) {
      const Index image = part / plan.channel_pieces, stride = shape.channels;
      const Range channels = piece_of(stride, plan.channel_pieces, part % plan.channel_pieces);
      T* values = result + image * shape.pixels * stride;
      const Index runs = plan.channel_pieces == 1 ? 1 : shape.pixels;
      for (Index run = 0; run < runs; ++run)
        std::fill_n(values + run * stride + channels.begin, shape.pixels / runs * channels.size(),
                    start);
      for (Index i = 0; i < shape.indices; ++i) {
        for (Index c = channels.begin; c < channels.end; ++c) {
          const Index at = (image * shape.indices + i) * stride + c;
          if (shape.exists(indices[at])) put(values[indices[at] * stride + c], at, i);
        }
      }
    }
  });
}

// Buffers: the cotangent; indices; the images' cotangent.
void take_pixels_adjoint(const ScatterPlan& plan, Context& context) {
  const float* changes = buffer<const float>(context, 0);
  scatter(plan, context, buffer<const std::int32_t>(context, 1), buffer<float>(context, 2), 0.f,
          [=](float& sum, Index at, Index) { sum += changes[at]; });
}
ACL_KERNEL(take_pixels_adjoint);

// Buffers: indices; for each pixel, the last index that names it.
void last_writers(const ScatterPlan& plan, Context& context) {
  scatter(plan, context, buffer<const std::int32_t>(context, 0), buffer<std::int32_t>(context, 1),
          -1, [](std::int32_t& writer, Index, Index number) { writer = number; });
}
ACL_KERNEL(last_writers);

}  // namespace
}  // namespace acl
