// Builds the tables of pointers through which a convolution reads its input and writes its result.
//
// A *segment* is the run of input that one pointer stands for: the channels of one tap. With
// very few channels, as in a first layer, it is a whole row of the window instead.
#pragma once

#include "kernels/cpu/conv/conv.h"

namespace acl {

template <class T>
class IndirectionOf {
 public:
  // Takes room for `max_pixels` outputs from the arena.
  IndirectionOf(const Image& input, const FilterBank& bank, const Planes& planes, bool merges_row,
                Index max_pixels, Arena& arena)
      : input_(input),
        planes_(planes),
        row_taps_(merges_row ? bank.w : 1),
        stride_(max_pixels),
        table_(arena.take<const T*>(bank.h * bank.w / row_taps_ * max_pixels)),
        zeros_(arena.take<T>(row_taps_ * input.c)),
        patches_(arena.take<T>(merges_row ? bank.h * bank.w * input.c * max_pixels : 0)) {}

  const T* const* segment(Index index) const { return table_ + index * stride_; }
  Index stride() const { return stride_; }
  Index taps_per_segment() const { return row_taps_; }

  void build(const T* data, const Phase& rows, const Phase& columns, Range pixels) {
    ACL_ASSERT(pixels.size() <= stride_ && input_.c_stride == 1);
    ACL_ASSERT(row_taps_ == 1 || input_.w_stride == input_.c);
    T* patch = patches_;
    bool has_zeros = false;
    const Index per_row = columns.taps / row_taps_, step = columns.stride * input_.w_stride;
    for (Index tx = 0; tx < per_row; ++tx) {
      const Range inside{columns.inside(tx, input_.w).begin,
                         columns.inside(tx + row_taps_ - 1, input_.w).end};
      for_each_row(rows, columns, pixels, [&](Index image, Index y, Range xs, Index first) {
        const Index begin = std::clamp(inside.begin, xs.begin, xs.end);
        const Index end = std::clamp(inside.end, begin, xs.end);
        for (Index row = 0, tz = 0, ty = 0; row < planes_.phase.taps * rows.taps; ++row, ++ty) {
          if (ty == rows.taps) ty = 0, ++tz;
          const T** entries = table_ + (row * per_row + tx) * stride_ + first;
          const Index plane = planes_.input(image, tz), input_y = rows.input(y, ty);
          const bool is_padding = plane < 0 || input_y < 0 || input_y >= input_.h;
          has_zeros |= is_padding || end - begin < xs.size();
          if (is_padding) {
            std::fill_n(entries, xs.size(), zeros_);
            continue;
          }
          const T* line = data + input_.at(plane, input_y, 0);
          const auto edge = [&](Index x) {
            return row_taps_ > 1 ? pad(patch, line, columns.input(x, 0)) : zeros_;
          };
          for (Index x = xs.begin; x < begin; ++x) *entries++ = edge(x);
          const Index offset = columns.input(begin, tx) * input_.w_stride;
          for (Index i = 0; i < end - begin; ++i) *entries++ = line + (offset + i * step);
          for (Index x = end; x < xs.end; ++x) *entries++ = edge(x);
        }
      });
    }
    if (has_zeros) std::fill_n(zeros_, row_taps_ * input_.c, T(0));
  }

  // Makes the only segment a copy of the pixels, which are `stride` apart.
  void point_at_copy(const T* copy, Index stride, Index pixels) {
    for (Index i = 0; i < pixels; ++i) table_[i] = copy + i * stride;
  }

 private:
  // Copies a row of the window that hangs over the image's side, with its zeros.
  const T* pad(T*& patch, const T* line, Index first_x) const {
    const Index begin = first_x * input_.c, count = row_taps_ * input_.c;
    for (Index i = begin; i < begin + count; ++i)
      *patch++ = i >= 0 && i < input_.w * input_.c ? line[i] : T(0);
    return patch - count;
  }

  const Image& input_;
  const Planes& planes_;
  Index row_taps_, stride_;
  const T** table_;
  T *zeros_, *patches_;
};

using Indirection = IndirectionOf<float>;

// Points at the unpacked weights of one filter for each tap of a share, and counts the taps.
inline Index point_at_taps(const float** taps, const Context& context, const Layer& layer,
                           const Share& share, Index group, Index first_filter) {
  const float* weights = buffer<const float>(context, kWeights);
  const Index rows = layer.planes.phase.taps * share.rows.taps;
  for (Index row = 0; row < rows; ++row) {
    const Index y = layer.planes.bank_row(share.rows, row);
    for (Index x = 0; x < share.columns.taps; ++x)
      *taps++ = weights + layer.bank.at(group, y, share.columns.tap(x), 0, first_filter);
  }
  return rows * share.columns.taps;
}

// For each pixel of a share: where its result goes, and where its residual lies if there is one.
struct Destinations {
  float** targets;
  const float** addends;

  Destinations(Index max_pixels, Arena& arena)
      : targets(arena.take<float*>(max_pixels)), addends(arena.take<const float*>(max_pixels)) {}

  void build(const Layer& layer, const Context& context, const Share& share) {
    const Phase &rows = share.rows, &columns = share.columns;
    const float* residual = buffer<const float>(context, kResidual);
    float* output = buffer<float>(context, kOutput);
    for_each_row(rows, columns, share.pixels, [&](Index image, Index y, Range xs, Index first) {
      const auto point = [&](auto* table, auto* data, const Image& shape) {
        auto* pixel =
            data + shape.at(layer.planes.output(image), rows.output(y), columns.output(xs.begin));
        const Index step = columns.output_step * shape.w_stride;
        for (Index i = 0; i < xs.size(); ++i) table[first + i] = pixel + i * step;
      };
      point(targets, output, layer.output);
      if (residual) point(addends, residual, layer.residual);
    });
  }
};

}  // namespace acl
