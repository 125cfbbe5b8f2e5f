// Pooling and resizing are *separable*: an output reduces a few neighbouring rows, then a few
// neighbouring columns. The rows go first, because that pass runs along whole lines of memory
// whatever the layout, and leaves its result in L1. The methods differ in the pass over columns.
//
// A Reduction says what is done with the taps:
//   In, Sum, Out             the element types in the source, in registers and in the result
//   kIdentity                the Sum of no taps
//   kUnrolls                 whether it is common enough to be compiled for each number of taps
//   read<V>(source)          a vector of Sums
//   first(x, weight), next(sum, x, weight), where the weight is a scalar or a vector
//   write(target, sums, count)
#pragma once

#include "kernels/cpu/base/transpose.h"
#include "kernels/cpu/simd/look_up.h"

namespace acl {

enum Method : Index {
  kChannels,    // vectors run over the channels of a pixel
  kPixels,      // a pixel fits sixteen bytes
  kSparse,      // the same, but most pixels are skipped, so both passes are done at once
  kShuffled,    // vectors run along the row, and a table says where each lane finds its taps
  kTransposed,  // several rows are transposed, so that vectors run over them
};

// The source and result are described by the same axes. Channels that are not adjacent in memory
// are `planes`, and then `channels` is one. A tile is some rows, columns and channels of the
// result.
struct SeparablePlan {
  Image source, result;
  Index source_size, planes, channels;
  Index row_taps, column_taps;  // the most that an output has
  Index is_two_by_two;  // every output has two rows and two columns, and a pixel 8 bytes or more
  Method method;
  Index tile_rows, tile_columns, tile_channels, tile_inputs, tiles_per_item;
  Index shuffled_vectors;  // of inputs, among which a vector of outputs finds its taps
  DType source_type, result_type;
};

constexpr int kMostRows = 16;

struct Span {
  std::int32_t first, count;
};

// Stores may alias a table, so only a copy of its kEach entries per tap can stay in registers.
template <int kEach, class Count, class T>
ACL_INLINE const T* held_if_few(Count, const T* table, T* copy) {
  if constexpr (std::is_integral_v<Count>) {
    return table;
  } else {
    ACL_UNROLL
    for (int k = 0; k < kEach * Count::value; ++k) copy[k] = load<T>(table + k);
    return copy;
  }
}

// Buffers: source; spans and weights of the rows; of the columns; each tile's span; result.
// For kShuffled the columns' tables have an entry for each vector of outputs: the span of elements
// that it reads, and for each tap a vector of places in that span (-1 for none) and one of weights.
template <class Reduction>
class Separable {
  using In = typename Reduction::In;
  using Sum = typename Reduction::Sum;
  using Out = typename Reduction::Out;
  using Weight = typename Reduction::Weight;
  using Wide = Vector<Sum, kVectorBytes>;
  using Pixel = Vector<Sum, 16>;
  using Block = BlockRow<Sum>;
  static constexpr int kWide = kLanesOf<Wide>, kBlock = kLanesOf<Block>;

 public:
  static void run(const SeparablePlan& plan, Context& context) {
    ACL_ASSERT(plan.tile_rows <= kMostRows && plan.tiles_per_item > 0);
    ACL_ASSERT(plan.method != kTransposed || plan.tile_rows == kBlock);
    ACL_ASSERT((plan.method != kPixels && plan.method != kSparse) ||
               plan.channels <= kLanesOf<Pixel>);
    const Separable self(plan, context);
    const Index depth = plan.tile_rows;
    const Index rows = plan.result.n * plan.planes * plan.result.h;
    const Index across = ceil_div(plan.result.w, plan.tile_columns);
    const Index blocks = ceil_div(plan.channels, plan.tile_channels);
    const Index tiles = ceil_div(rows, depth) * blocks * across;
    const Index scratch = (2 * self.line_ + self.staged_) * depth * sizeof(Sum);
    parallel_for(context, ceil_div(tiles, plan.tiles_per_item), scratch,
                 [&](Index item, void* own) {
                   const Index end = std::min(tiles, (item + 1) * plan.tiles_per_item);
                   const Index begin = item * plan.tiles_per_item;
                   Index column = begin % across, block = begin / across % blocks;
                   Index index = begin / across / blocks * depth;
                   Row row = self.row(index);
                   for (Index i = begin; i < end; ++i) {
                     const Tile tile = self.tile(column, block);
                     Row next;
                     if (plan.method == kShuffled || plan.method == kTransposed) {
                       next = self.several_rows(row, std::min(depth, rows - index), tile,
                                                static_cast<Sum*>(own));
                     } else {
                       next = self.after(row);
                       self.one_row(row, tile, static_cast<Sum*>(own));
                     }
                     if (++column < across) continue;
                     column = 0;
                     if (++block < blocks) continue;
                     block = 0, index += depth, row = next;
                   }
                 });
  }

 private:
  struct Row {
    Index image, plane, y;
  };

  struct Tile {
    Index column, columns, channel, channels;
    Span inputs;
  };

  // The taps of one output, which are `step` elements apart.
  template <class T>
  struct Taps {
    const T* first;
    Index step, count;
    const Weight* weights;
  };

  Separable(const SeparablePlan& plan, const Context& context)
      : plan_(plan),
        source_(buffer<const In>(context, 0)),
        row_spans_(buffer<const Span>(context, 1)),
        row_weights_(buffer<const Weight>(context, 2)),
        column_spans_(buffer<const Span>(context, 3)),
        column_weights_(buffer<const Weight>(context, 4)),
        tile_spans_(buffer<const Span>(context, 5)),
        result_(buffer<Out>(context, 6)),
        line_(round_up(plan.tile_inputs * plan.tile_channels, kWide) +
              (plan.shuffled_vectors + 1) * kWide),
        staged_(round_up(plan.tile_columns * plan.tile_channels, kWide) + kWide) {}

  Row row(Index index) const {
    const Index plane = index / plan_.result.h;
    return {plane / plan_.planes, plane % plan_.planes, index % plan_.result.h};
  }

  Row after(Row row) const {
    if (row.y + 1 < plan_.result.h) return {row.image, row.plane, row.y + 1};
    return row.plane + 1 < plan_.planes ? Row{row.image, row.plane + 1, 0}
                                        : Row{row.image + 1, 0, 0};
  }

  Tile tile(Index across, Index block) const {
    const Index column = across * plan_.tile_columns, channel = block * plan_.tile_channels;
    return {column, std::min(plan_.tile_columns, plan_.result.w - column), channel,
            std::min(plan_.tile_channels, plan_.channels - channel), tile_spans_[across]};
  }

  Taps<In> row_taps(Row row, const Tile& tile) const {
    const Span span = row_spans_[row.y];
    const Index at =
        plan_.source.at(row.image, span.first, tile.inputs.first, row.plane + tile.channel);
    return {source_ + at, plan_.source.h_stride, span.count, row_weights_ + row.y * plan_.row_taps};
  }

  Out* target(Row row, const Tile& tile) const {
    return result_ + plan_.result.at(row.image, row.y, tile.column, row.plane + tile.channel);
  }

  // Whether `length` elements of every tap, and the vector after them, lie in the source's buffer.
  bool may_overread(const Taps<In>& taps, Index length) const {
    return taps.first - source_ + (taps.count - 1) * taps.step + length + kWide <=
           plan_.source_size;
  }

  // Calls body with the usual numbers of taps as compile-time constants.
  template <class Body>
  ACL_INLINE static void with_taps(Index count, const Body& body) {
    if constexpr (Reduction::kUnrolls) {
      if (count == 2) return body(std::integral_constant<int, 2>());
      if (count == 3) return body(std::integral_constant<int, 3>());
      if (count == 4) return body(std::integral_constant<int, 4>());
    }
    body(count);
  }

  // A constant count is at least one, and unrolls.
  template <class V, class Count, class Read>
  ACL_INLINE static V reduced(Count count, const Weight* weights, const Read& read) {
    if (count == 0) return splat<V>(Reduction::kIdentity);
    V sum = Reduction::first(read(0), weights[0]);
    if constexpr (std::is_integral_v<Count>) {
      for (Index k = 1; k < count; ++k) sum = Reduction::next(sum, read(k), weights[k]);
    } else {
      ACL_UNROLL
      for (int k = 1; k < Count::value; ++k) sum = Reduction::next(sum, read(k), weights[k]);
    }
    return sum;
  }

  // Reduces kCount rows into `line`, or onto it. Writes whole vectors.
  template <int kCount, bool kOnto>
  ACL_INLINE static void rows_pass(const In* from, Index step, const Weight* given, Index length,
                                   Sum* line) {
    Weight weights[kCount];
    std::copy_n(given, kCount, weights);
    for (Index i = 0; i < length; i += kWide) {
      const Wide x = Reduction::template read<Wide>(from + i);
      Wide sum = kOnto ? Reduction::next(load<Wide>(line + i), x, weights[0])
                       : Reduction::first(x, weights[0]);
      ACL_UNROLL
      for (int k = 1; k < kCount; ++k) {
        sum = Reduction::next(sum, Reduction::template read<Wide>(from + k * step + i), weights[k]);
      }
      store(line + i, sum);
    }
  }

  // Four rows at a time, which is as many streams as prefetchers follow well.
  ACL_INLINE void reduce_rows(Taps<In> taps, Index length, Sum* line) const {
    const Index whole = taps.count == 0 ? 0 : may_overread(taps, length) ? length : length & -kWide;
    for (Index k = 0; k < taps.count; k += 4) {
      with_constant<1, 4>(std::min<Index>(4, taps.count - k), [&](auto count) ACL_LAMBDA {
        const In* from = taps.first + k * taps.step;
        if (k == 0) {
          rows_pass<count, false>(from, taps.step, taps.weights, whole, line);
        } else {
          rows_pass<count, true>(from, taps.step, taps.weights + k, whole, line);
        }
      });
    }
    if (whole < length) reduce_rows_carefully(taps, whole, length, line);
  }

  __attribute__((noinline)) static void reduce_rows_carefully(Taps<In> taps, Index begin, Index end,
                                                              Sum* line) {
    for (Index i = begin; i < end; i += kWide) {
      store(line + i, reduced<Wide>(taps.count, taps.weights, [&](Index k) {
              In copy[kWide] = {};
              std::copy_n(taps.first + k * taps.step + i, std::min<Index>(kWide, end - i), copy);
              return Reduction::template read<Wide>(copy);
            }));
    }
  }

  // Calls body(x, first input, number of taps, weights) for each column of a tile.
  template <class Body>
  ACL_INLINE void each_column(const Tile& tile, const Body& body) const {
    const Span* spans = column_spans_ + tile.column;
    const Index pitch = plan_.column_taps, origin = tile.inputs.first, columns = tile.columns;
    const Weight* weights = column_weights_ + tile.column * pitch;
    for (Index x = 0; x < columns; ++x, weights += pitch) {
      const Span span = spans[x];
      with_taps(span.count,
                [&](auto count) ACL_LAMBDA { body(x, span.first - origin, count, weights); });
    }
  }

  // Reduces pixels of `length` Sums, calling write(x, i, sums) for each vector of each.
  template <class V, class Length, class Write>
  ACL_INLINE void reduce_columns(const Tile& tile, const Sum* line, Index step, Length length,
                                 const Write& write) const {
    each_column(tile, [=](Index x, Index first, auto count, const Weight* given) ACL_LAMBDA {
      const Sum* from = line + first * step;
      Weight held[4];
      const Weight* weights = held_if_few<1>(count, given, held);
      for (Index i = 0; i < length; i += kLanesOf<V>) {
        write(x, i, reduced<V>(count, weights, [=](Index k) ACL_LAMBDA {
                return load<V>(from + k * step + i);
              }));
      }
    });
  }

  ACL_INLINE void one_row(Row row, const Tile& tile, Sum* line) const {
    const Taps<In> taps = row_taps(row, tile);
    const Index channels = tile.channels, length = tile.inputs.count * channels;
    Out* to = target(row, tile);
    Sum* staged = line + line_;
    if (plan_.method == kSparse && may_overread(taps, length)) {
      const Index ahead = row_taps(after(row), tile).first - taps.first;
      if constexpr (std::is_same_v<Out, Sum>) {
        if (plan_.is_two_by_two) return two_by_two(taps, ahead, tile, to);
      }
      both_at_once(taps, ahead, tile, staged);
      return write_line(to, staged, tile.columns * channels);
    }
    if (plan_.method == kChannels && taps.count == 2 && channels % kWide == 0 &&
        tile.columns * plan_.column_taps <= tile.inputs.count) {
      return unshared(taps, tile, to);
    }
    const bool is_dense = plan_.source.w_stride == channels;
    for (Index x = 0; x < (is_dense ? 1 : tile.inputs.count); ++x) {
      Taps<In> part = taps;
      part.first += x * plan_.source.w_stride;
      reduce_rows(part, is_dense ? length : channels, line + x * channels);
    }

    if (plan_.method != kChannels) {
      over_pixels(tile, line, staged);
      return write_line(to, staged, tile.columns * channels);
    }
    over_channels(tile, line, to);
  }

  __attribute__((noinline)) void over_channels(const Tile& tile, const Sum* line, Out* to) const {
    const Index channels = tile.channels, step = plan_.result.w_stride;
    const bool is_whole = channels % kWide == 0;
    if (is_whole) {
      return reduce_columns<Wide>(tile, line, channels, channels,
                                  [=](Index x, Index i, Wide sums) ACL_LAMBDA {
                                    Reduction::write(to + x * step + i, sums, kWide);
                                  });
    }
    reduce_columns<Wide>(tile, line, channels, channels,
                         [=](Index x, Index i, Wide sums) ACL_LAMBDA {
                           Reduction::write(to + x * step + i, sums, channels - i);
                         });
  }

  // Two rows whose columns no outputs share need no line, so reads and writes stream together.
  __attribute__((noinline)) void unshared(Taps<In> taps, const Tile& tile, Out* to) const {
    const Index channels = tile.channels, from_step = plan_.source.w_stride,
                to_step = plan_.result.w_stride;
    const Weight upper = taps.weights[0], lower = taps.weights[1];
    each_column(tile, [=](Index x, Index first, auto count, const Weight* given) ACL_LAMBDA {
      Weight held[4];
      const Weight* weights = held_if_few<1>(count, given, held);
      for (Index i = 0; i < channels; i += kWide) {
        const auto column = [&](Index k) ACL_LAMBDA {
          const In* from = taps.first + (first + k) * from_step + i;
          const Wide sum = Reduction::first(Reduction::template read<Wide>(from), upper);
          return Reduction::next(sum, Reduction::template read<Wide>(from + taps.step), lower);
        };
        Reduction::write(to + x * to_step + i, reduced<Wide>(count, weights, column), kWide);
      }
    });
  }

  // Each store spills into the next pixel, which the next store puts right.
  __attribute__((noinline)) void over_pixels(const Tile& tile, const Sum* line, Sum* staged) const {
    const Index channels = tile.channels;
    reduce_columns<Pixel>(tile, line, channels, std::integral_constant<int, 1>(),
                          [=](Index x, Index, Pixel sums)
                              ACL_LAMBDA { store(staged + x * channels, sums); });
  }

  // For one or two rows. The next output row is `ahead` elements on, too far for the CPU to guess.
  __attribute__((noinline)) void both_at_once(Taps<In> taps, Index ahead, const Tile& tile,
                                              Sum* staged) const {
    const Index channels = tile.channels;
    with_constant<1, 2>(taps.count, [&](auto rows) ACL_LAMBDA {
      const Weight held[2] = {taps.weights[0], taps.weights[rows - 1]};
      each_column(tile, [=](Index x, Index first, auto count, const Weight* weights) ACL_LAMBDA {
        const In* from = taps.first + first * channels;
        for (int y = 0; y < rows; ++y) __builtin_prefetch(from + ahead + y * taps.step, 0, 2);
        const auto column = [&](Index k) ACL_LAMBDA {
          return reduced<Pixel>(rows, held, [&](Index y) ACL_LAMBDA {
            return Reduction::template read<Pixel>(from + y * taps.step + k * channels);
          });
        };
        store(staged + x * channels, reduced<Pixel>(count, weights, column));
      });
    });
  }

  // The same for a bilinear shrink, whose loop needs no branch and no staging.
  __attribute__((noinline)) void two_by_two(Taps<In> taps, Index ahead, const Tile& tile,
                                            Out* to) const {
    const Index channels = tile.channels, last = tile.columns - 1;
    const Span* spans = column_spans_ + tile.column;
    const Weight* weights = column_weights_ + 2 * tile.column;
    const Weight held[2] = {taps.weights[0], taps.weights[1]};
    const In* upper = taps.first - tile.inputs.first * channels;
    const auto pixel = [=](Index x) ACL_LAMBDA {
      const In* from = upper + spans[x].first * channels;
      for (int y = 0; y < 2; ++y) __builtin_prefetch(from + ahead + y * taps.step, 0, 2);
      constexpr std::integral_constant<int, 2> kTwo;
      return reduced<Pixel>(kTwo, weights + 2 * x, [=](Index k) ACL_LAMBDA {
        return reduced<Pixel>(kTwo, held, [=](Index y) ACL_LAMBDA {
          return Reduction::template read<Pixel>(from + y * taps.step + k * channels);
        });
      });
    };
    for (Index x = 0; x < last; ++x) store(to + x * channels, pixel(x));
    const Pixel final_pixel = pixel(last);
    std::memcpy(to + last * channels, &final_pixel, channels * sizeof(Out));
  }

  static void write_line(Out* to, const Sum* sums, Index length) {
    for (Index i = 0; i < length; i += kWide) {
      Reduction::write(to + i, load<Wide>(sums + i), length - i);
    }
  }

  // Returns the row after them.
  Row several_rows(Row row, Index rows, const Tile& tile, Sum* lines) const {
    Out* targets[kMostRows];
    for (Index i = 0; i < rows; ++i, row = after(row)) {
      reduce_rows(row_taps(row, tile), tile.inputs.count * tile.channels, lines + i * line_);
      targets[i] = target(row, tile);
    }
    if (plan_.method == kTransposed) {
      transposed(tile, lines, targets, rows);
    } else if constexpr (sizeof(Sum) == 4 && kMostTableVectors > 0) {
      const Index vectors = plan_.shuffled_vectors;  // 1 to 4, 6 or 9
      with_constant<1, std::min(6, kMostTableVectors)>(
          vectors <= 4 ? vectors : vectors / 3 + 3, [&](auto size) {
            with_taps(plan_.column_taps, [&](auto taps) {
              shuffled<size <= 4 ? size : 3 * (size - 3)>(taps, tile, lines, targets, rows);
            });
          });
    }
    return row;
  }

  template <int kVectors, class Count>
  __attribute__((noinline)) void shuffled(Count taps, const Tile& tile, const Sum* lines,
                                          Out* const* targets, Index rows) const {
    using Lanes = Vector<std::int32_t, sizeof(Wide)>;
    const Index length = tile.columns * tile.channels, start = tile.column * tile.channels;
    const Span* span = column_spans_ + start / kWide;
    const auto* table = reinterpret_cast<const Lanes*>(column_weights_) + 2 * start / kWide * taps;
    const Index origin = tile.inputs.first * tile.channels, pitch = line_;
    for (Index i = 0; i < length; i += kWide, ++span, table += 2 * taps) {
      Lanes held[8];
      const Lanes* entries = held_if_few<2>(taps, table, held);
      const Sum* from = lines + (span->first - origin);
      for (Index row = 0; row < rows; ++row, from += pitch) {
        Lanes inputs[kVectors];
        ACL_UNROLL
        for (int v = 0; v < kVectors; ++v) inputs[v] = load<Lanes>(from + v * kWide);
        const auto tap = [&](Index k) ACL_LAMBDA {
          const Lanes places = load<Lanes>(entries + 2 * k);
          return Wide(places < 0 ? Lanes(splat<Wide>(Reduction::kIdentity))
                                 : look_up(inputs, places));
        };
        Wide sum = Reduction::first(tap(0), load<Wide>(entries + 1));
        for (Index k = 1; k < taps; ++k)
          sum = Reduction::next(sum, tap(k), load<Wide>(entries + 2 * k + 1));
        Reduction::write(targets[row] + i, sum, length - i);
      }
    }
  }

  void transposed(const Tile& tile, Sum* lines, Out* const* targets, Index rows) const {
    const Index channels = tile.channels, length = tile.inputs.count * channels;
    Sum *columns = lines + kBlock * line_, *staged = columns + kBlock * line_;
    transpose_matrix(columns, kBlock, lines, line_, kBlock, round_up(length, kBlock));
    const Index step = channels * kBlock;
    const auto keep = [=](Index x, Index i, Block sums)
                          ACL_LAMBDA { store(staged + x * step + i, sums); };
    if (channels == 1) {
      reduce_columns<Block>(tile, columns, kBlock, std::integral_constant<int, 1>(), keep);
    } else {
      reduce_columns<Block>(tile, columns, step, step, keep);
    }
    write_transposed(targets, rows, staged, tile.columns * channels);
  }

  static void write_transposed(Out* const* targets, Index rows, const Sum* staged, Index length) {
    for (Index x = 0; x < length; x += kBlock) {
      Block block[kBlock];
      ACL_UNROLL
      for (int i = 0; i < kBlock; ++i) block[i] = load<Block>(staged + (x + i) * kBlock);
      transpose(block);
      if (rows == kBlock && x + kBlock <= length) {
        ACL_UNROLL
        for (int i = 0; i < kBlock; ++i) Reduction::write(targets[i] + x, block[i], kBlock);
      } else {
        for (Index i = 0; i < rows; ++i) Reduction::write(targets[i] + x, block[i], length - x);
      }
    }
  }

  const SeparablePlan& plan_;
  const In* source_;
  const Span* row_spans_;
  const Weight* row_weights_;
  const Span* column_spans_;
  const Weight* column_weights_;
  const Span* tile_spans_;
  Out* result_;
  Index line_, staged_;  // elements of scratch for one row of a tile's inputs, and of its outputs
};

}  // namespace acl
