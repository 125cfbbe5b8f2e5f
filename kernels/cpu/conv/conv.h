// How the convolution kernels are told their geometry; backends/cpu/conv/problem.py writes it.
#pragma once

#include "kernels/cpu/base/arena.h"
#include "kernels/cpu/base/lookahead.h"
#include "kernels/cpu/gemm/epilogue.h"

namespace acl {

// A layer's filters, as strided weights. A gradient's flipped and transposed weights are the same
// buffer with other strides.
struct FilterBank {
  Index offset, h, w, channels, filters, groups;  // channels and filters are those of one group
  Index h_stride, w_stride, channel_stride, filter_stride, group_stride;

  Index at(Index group, Index y, Index x, Index channel, Index filter) const {
    return offset + group * group_stride + y * h_stride + x * w_stride + channel * channel_stride +
           filter * filter_stride;
  }
};

// With input dilation, most taps fall on inserted zeros. The outputs along an axis then split into
// *phases*, each an ordinary convolution with some of the taps. Otherwise there is one phase.
struct Phase {
  Index outputs, first_output, output_step;
  Index taps, first_tap, tap_step;
  Index first_input, stride, dilation;

  Index output(Index i) const { return first_output + i * output_step; }
  Index tap(Index t) const { return first_tap + t * tap_step; }
  Index input(Index i, Index t) const { return first_input + i * stride + t * dilation; }

  // The outputs for which tap t lies inside an axis of `length`.
  Range inside(Index t, Index length) const {
    const auto first_from = [&](Index edge) {
      return std::min(outputs, ceil_div(std::max<Index>(edge - input(0, t), 0), stride));
    };
    return {first_from(0), first_from(length)};
  }

  // The taps of output i that lie inside an axis of `length`.
  Range taps_inside(Index i, Index length) const {
    Range kept{0, taps};
    while (kept.size() > 0 && input(i, kept.begin) < 0) ++kept.begin;
    while (kept.size() > 0 && input(i, kept.end - 1) >= length) --kept.end;
    return kept;
  }
};

// A batch of volumes is an Image whose `n` counts planes, and its window is a FilterBank whose `h`
// counts the rows of all planes. One launch computes one phase of the depth, and numbers the planes
// of that as its images. A 2-D layer has volumes of one plane.
struct Planes {
  Phase phase;
  Index inputs, outputs;  // in one volume
  Index window_rows;      // in one plane of the window

  static constexpr Planes flat() { return {{1, 0, 1, 1, 0, 1, 0, 1, 1}, 1, 1, 1}; }

  Index volume(Index image) const { return phase.outputs == 1 ? image : image / phase.outputs; }
  Index place(Index image) const { return image - volume(image) * phase.outputs; }
  Index images(const Image& input) const { return input.n / inputs * phase.outputs; }

  Index output(Index image) const { return volume(image) * outputs + phase.output(place(image)); }

  // The plane that an image's tap t meets, or -1 for padding.
  Index input(Index image, Index t) const {
    const Index plane = phase.input(place(image), t);
    return plane < 0 || plane >= inputs ? -1 : volume(image) * inputs + plane;
  }

  // The bank's row for one of the phase.taps * rows.taps rows that take part.
  Index bank_row(const Phase& rows, Index i) const {
    if (i < rows.taps) return phase.first_tap * window_rows + rows.tap(i);
    return phase.tap(i / rows.taps) * window_rows + rows.tap(i % rows.taps);
  }
};

// Calls visit(image, y, range of x, index of the first pixel) for each row that `pixels` touch.
template <class Visit>
void for_each_row(const Phase& rows, const Phase& columns, Range pixels, const Visit& visit) {
  const Index row = pixels.begin / columns.outputs;
  Index image = row / rows.outputs, y = row % rows.outputs, x = pixels.begin % columns.outputs;
  for (Index done = 0; done < pixels.size(); x = 0) {
    const Index count = std::min(columns.outputs - x, pixels.size() - done);
    visit(image, y, Range{x, x + count}, done);
    done += count;
    if (++y == rows.outputs) y = 0, ++image;
  }
}

// What every forward kernel's plan starts with.
struct Layer {
  Image input, output, residual;
  FilterBank bank;
  Planes planes;
  Activation activation;
  Streams streams;
};

// Their buffers. The phases are those of the rows, then those of the columns. The direct, Winograd
// and depthwise kernels may also have a scale and a shift, which come between bias and residual.
enum LayerBuffer { kInput, kWeights, kBias, kResidual, kPhases, kOutput, kScale, kShift };

// A row of that scale, and of that shift, from the filter numbered `first` on.
inline FilterScales filter_scales(const Context& context, Index first) {
  if (!context.buffers[kScale]) return {};
  return {buffer<const float>(context, kScale) + first,
          buffer<const float>(context, kShift) + first};
}

inline Lookahead look_past(const Streams& streams, const Context& context, Index piece,
                           Index pieces) {
  const auto after = [&](LayerBuffer index, const Stream& stream) {
    return FetchRange::after(context.buffers[index], stream, piece, pieces);
  };
  return {{},
          after(kInput, streams.input),
          after(kOutput, streams.output),
          after(kResidual, streams.residual)};
}

// Neighbouring items take turns among the pairs of a row phase and a column phase.
struct PhaseGrid {
  Index rows, columns;

  Index size() const { return rows * columns; }

  const Phase& row_phase(const Context& context, Index item) const {
    return buffer<const Phase>(context, kPhases)[item % size() / columns];
  }

  const Phase& column_phase(const Context& context, Index item) const {
    return buffer<const Phase>(context, kPhases)[rows + item % size() % columns];
  }
};

// An item of a direct convolution: some output pixels of one phase, and some blocks of filters.
struct Share {
  const Phase &rows, &columns;
  Range pixels, blocks;
  Index item, items;
};

// Runs an Item, which takes its scratch memory from an arena, on each share that has pixels.
template <class Item, class Plan, class Pieces>
void run_items(const Plan& plan, const Pieces& pieces, Context& context, Index blocks) {
  Arena sizing(nullptr);
  const Item measured(plan, context, sizing);
  const Index items = pieces.pixel_pieces * pieces.block_pieces * plan.phases.size();
  parallel_for(context, items, sizing.used(), [&](Index item, void* scratch) {
    const Phase& rows = plan.phases.row_phase(context, item);
    const Phase& columns = plan.phases.column_phase(context, item);
    const Index piece = item / plan.phases.size();
    const Index total = plan.layer.output.n * rows.outputs * columns.outputs;
    const Range pixels = piece_of(total, pieces.pixel_pieces, piece / pieces.block_pieces);
    const Range mine = piece_of(blocks, pieces.block_pieces, piece % pieces.block_pieces);
    if (pixels.empty()) return;
    Arena arena(scratch);
    Item(plan, context, arena).run({rows, columns, pixels, mine, item, items});
  });
}

template <class Item, class Plan>
void run_items(const Plan& plan, Context& context, Index blocks) {
  run_items<Item>(plan, plan, context, blocks);
}

}  // namespace acl
