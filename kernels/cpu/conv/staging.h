// Convolution on a matrix unit, which reads the rows of its left factor at one stride. An item is
// some output pixels of one phase and some blocks of filters. It *stages* its input: it gives each
// pixel a row in scratch memory, with a copy of what the taps of its window meet.
//
// Taps can share a copy, since what one pixel's second tap meets is the next pixel's first. The
// output is then a *raster* with spare places after each row and each image, which hold the rest of
// the input, and a tap is a shift along the raster. A spare place's sums are thrown away.
//
// A Stager knows the type of the numbers, and has:
//   kKind, Finisher, tensors()
//   stage(raster, places, group)               writes the rows
//   product(raster)                            the left factor and its runs
//   panel(raster, block), finisher(raster, block)
//   start_sums(product, finisher, rows, room)  sets what the sums start from
#pragma once

#include <atomic>
#include <new>

#include "kernels/cpu/conv/panels.h"
#include "kernels/cpu/gemm/pipeline.h"

namespace acl {

constexpr Index kMostChunkBlocks = 8;

// Along one axis, tap t reads copy t % period, t / period * shift places further on.
struct Sharing {
  Index period, shift, spare;

  Phase copied(Phase phase) const {
    phase.outputs += spare, phase.taps = std::min(phase.taps, period);
    return phase;
  }

  Index offset(Index tap) const { return tap / period * shift; }
};

// backends/cpu/conv/staging.py chooses.
struct Staging {
  MatrixUnit unit;
  Sharing rows, columns;
  Index has_plain_rows;  // the input's pixels are whole granules, at one stride, and are the rows
  Index fetches_input;
  Index pixel_pieces, block_pieces;
  Index max_rows;       // that an item stages
  Index block_columns;  // only tiles can have fewer than kSumColumns
  Index chunk_blocks;   // which one group of rows passes before the next does

  // The window of the copies.
  FilterBank copied(FilterBank bank, Index window_rows) const {
    bank.h = bank.h / window_rows * std::min(window_rows, rows.period);
    bank.w = std::min(bank.w, columns.period);
    return bank;
  }
};

class Raster {
 public:
  const Phase &rows, &columns;
  const Phase copied_rows, copied_columns;

  Raster(const Staging& staging, const Phase& rows, const Phase& columns)
      : rows(rows),
        columns(columns),
        copied_rows(staging.rows.copied(rows)),
        copied_columns(staging.columns.copied(columns)),
        staging_(staging) {}

  // As far as the last output.
  Index size(Index images) const {
    return ((images - 1) * copied_rows.outputs + rows.outputs - 1) * copied_columns.outputs +
           columns.outputs;
  }

  // How many more places are read after the last that is computed.
  Index reach() const {
    return shift(std::max<Index>(rows.taps - 1, 0), std::max<Index>(columns.taps - 1, 0));
  }

  // Calls visit(row, column, copy, shift) for the window's rows, over all planes, and for every
  // `merged`th column. The copies are numbered likewise.
  template <class Visit>
  void for_each_tap(const Planes& planes, Index merged, const Visit& visit) const {
    for (Index row = 0; row < planes.phase.taps * rows.taps; ++row) {
      const Index y = row % rows.taps;
      const Index copied_row = row / rows.taps * copied_rows.taps + y % copied_rows.taps;
      for (Index x = 0; x < columns.taps; x += merged) {
        visit(row, x, (copied_row * copied_columns.taps + x % copied_columns.taps) / merged,
              shift(y, x));
      }
    }
  }

 private:
  Index shift(Index y, Index x) const {
    return staging_.rows.offset(y) * copied_columns.outputs + staging_.columns.offset(x);
  }

  const Staging& staging_;
};

struct RunList {
  Run* runs;
  Index count = 0;

  void add(Run run) {
    Run* last = count ? runs + count - 1 : nullptr;
    if (last && run.in_row == last->in_row + last->steps &&
        run.in_panel == last->in_panel + last->steps) {
      last->steps += run.steps;
    } else {
      runs[count++] = run;
    }
  }
};

struct Tensors {
  Planes planes;
  Index input_bytes, residual_bytes, result_bytes;  // of an element
  int result_buffer;
  bool is_input_ready;  // whether staging would leave its values as they are
};

template <class Stager, class Plan>
class StagedItem {
  using Finisher = typename Stager::Finisher;

 public:
  StagedItem(const Plan& plan, const Context& context, Arena& arena)
      : plan_(plan),
        staging_(plan.staging),
        context_(context),
        stager_(plan, context, arena),
        tensors_(stager_.tensors()),
        pixels_{arena.take<Byte*>(staging_.max_rows), arena.take<const Byte*>(staging_.max_rows)},
        waste_(arena.take<Byte>(plan.layer.output.c * sizeof(float))),
        finishers_(arena.take<Finisher>(2 * staging_.chunk_blocks)) {}

  // `previous` is the item that this thread ran last in this launch, or else negative.
  void run(Index item, Index previous) {
    const FilterBank& bank = plan_.layer.bank;
    const Raster raster(staging_, plan_.phases.row_phase(context_, item),
                        plan_.phases.column_phase(context_, item));
    const Index piece = item / plan_.phases.size() / staging_.block_pieces;
    const Range places = places_of(raster, piece);
    if (places.empty()) return;
    const Index all_blocks = Block::count(bank, staging_.block_columns),
                per_group = all_blocks / bank.groups;
    const Range blocks = piece_of(all_blocks, staging_.block_pieces,
                                  item / plan_.phases.size() % staging_.block_pieces);
    const bool is_staged = previous >= 0 && plan_.phases.size() * bank.groups == 1 &&
                           previous / staging_.block_pieces == piece;
    if (!is_staged) point_at_results(raster, places);

    // A last group that would read past the end of the input is staged all the same.
    const Index group = group_rows(staging_.unit), count = places.size();
    const bool is_in_place = staging_.has_plain_rows && tensors_.is_input_ready;
    const Index in_place = !is_in_place                     ? 0
                           : count % granule(staging_.unit) ? count / group * group
                                                            : count;
    const StepProduct staged = stager_.product(raster);

    const UnitScope scope(staging_.unit);
    Pipeline<Finisher> pipeline(staging_.unit, Stager::kKind);
    if (staging_.fetches_input && blocks.end == all_blocks) {
      pipeline.fetch_during(input_of(raster, places_of(raster, piece + 1)),
                            ceil_div(count, group) * blocks.size() * staged.steps() / kTileSide);
    }
    for (Index first = blocks.begin, turn = 0; first < blocks.end; turn ^= 1) {
      const Range chunk{first, std::min({blocks.end, first + staging_.chunk_blocks,
                                         (first / per_group + 1) * per_group})};
      if (!is_staged && in_place < count && (first == blocks.begin || first % per_group == 0))
        stager_.stage(raster, {places.begin + in_place, places.end + raster.reach()},
                      first / per_group);
      run_chunk(pipeline, raster, staged, places, in_place, chunk,
                finishers_ + turn * staging_.chunk_blocks);
      first = chunk.end;
    }
    pipeline.drain();
  }

 private:
  Range places_of(const Raster& raster, Index piece) const {
    const Index size = raster.size(plan_.layer.output.n), whole = granule(staging_.unit);
    const Range granules = piece_of(ceil_div(size, whole), staging_.pixel_pieces, piece);
    return {std::min(size, granules.begin * whole), std::min(size, granules.end * whole)};
  }

  const Byte* input_at(Index element) const {
    return buffer<const Byte>(context_, kInput) + element * tensors_.input_bytes;
  }

  // About what these places read, of an input without gaps.
  FetchRange input_of(const Raster& raster, Range places) const {
    const Image& input = plan_.layer.input;
    const auto address = [&](Index place) {
      const Phase &rows = raster.copied_rows, &columns = raster.copied_columns;
      const Index row = place / columns.outputs;
      const Index y = std::clamp<Index>(rows.input(row % rows.outputs, 0), 0, input.h);
      const Index x = std::clamp<Index>(columns.input(place % columns.outputs, 0), 0, input.w);
      return reinterpret_cast<std::uintptr_t>(input_at(input.at(row / rows.outputs, y, x)));
    };
    if (places.empty()) return {};
    return {address(places.begin),
            std::max(address(places.begin), address(places.end + raster.reach()))};
  }

  void point_at_results(const Raster& raster, Range places) const {
    const Phase &rows = raster.rows, &columns = raster.columns;
    const Byte* residual = buffer<const Byte>(context_, kResidual);
    for_each_row(
        raster.copied_rows, raster.copied_columns, places,
        [&](Index image, Index y, Range xs, Index first) {
          const Index real =
              y < rows.outputs ? std::clamp<Index>(columns.outputs - xs.begin, 0, xs.size()) : 0;
          const auto point = [&](auto* table, auto* data, const Image& shape, Index size) {
            const Index at =
                shape.at(tensors_.planes.output(image), rows.output(y), columns.output(xs.begin));
            const Index step = columns.output_step * shape.w_stride;
            for (Index i = 0; i < real; ++i) table[first + i] = data + (at + i * step) * size;
            std::fill(table + first + real, table + first + xs.size(), waste_);
          };
          point(pixels_.targets, buffer<Byte>(context_, tensors_.result_buffer), plan_.layer.output,
                tensors_.result_bytes);
          if (residual)
            point(pixels_.addends, residual, plan_.layer.residual, tensors_.residual_bytes);
        });
  }

  // The first `in_place` rows are read where they lie.
  void run_chunk(Pipeline<Finisher>& pipeline, const Raster& raster, StepProduct staged,
                 Range places, Index in_place, Range chunk, Finisher* finishers) {
    const FilterBank& bank = plan_.layer.bank;
    Factor panels[kMostChunkBlocks];
    for (Index i = 0; i < chunk.size(); ++i) {
      const Block block(bank, staging_.block_columns, chunk.begin + i);
      panels[i] = stager_.panel(raster, block);
      new (finishers + i) Finisher(stager_.finisher(raster, block));
    }
    const Index next = chunk.end % Block::count(bank, staging_.block_columns);
    Upcoming upcoming = fetch_meanwhile(
        staging_.unit,
        next == chunk.begin ? nullptr
                            : stager_.panel(raster, {bank, staging_.block_columns, next}).words,
        staging_.block_columns / kLanes, places.size());
    const Image& input = plan_.layer.input;
    for_each_group(staging_.unit, {0, places.size()}, [&](Range rows) {
      StepProduct product = staged;
      if (rows.begin < in_place) {
        product.left = input_at(input.at(0, 0, places.begin + rows.begin));
        product.left_stride = input.w_stride * tensors_.input_bytes;
      } else {
        product.left =
            static_cast<const Byte*>(staged.left) + (rows.begin - in_place) * staged.left_stride;
      }
      product.rows = rows.size();
      for (Index i = 0; i < chunk.size(); ++i) {
        product.panel = panels[i], product.vectors = finishers[i].vectors();
        stager_.start_sums(product, finishers[i], rows, pipeline.sums());
        pipeline.run(product, finishers[i], pixels_ + rows.begin, upcoming);
      }
    });
  }

  const Plan& plan_;
  const Staging& staging_;
  const Context& context_;
  Stager stager_;
  const Tensors tensors_;
  const Pixels pixels_;
  Byte* waste_;
  Finisher* finishers_;
};

template <class Stager, class Plan>
void run_staged(const Plan& plan, Context& context) {
  ACL_ASSERT(plan.staging.chunk_blocks <= kMostChunkBlocks);
  // A thread's scratch outlasts an item, so the next can use the rows that it staged.
  static std::atomic<Index> launches;
  static thread_local std::pair<Index, Index> latest;  // the launch, and its item
  const Index launch = ++launches;
  Arena sizing(nullptr);
  const StagedItem<Stager, Plan> measured(plan, context, sizing);
  const Index items = plan.staging.pixel_pieces * plan.staging.block_pieces * plan.phases.size();
  parallel_for(context, items, sizing.used(), [&](Index item, void* scratch) {
    const auto before = std::exchange(latest, {launch, item});
    Arena arena(scratch);
    StagedItem<Stager, Plan>(plan, context, arena)
        .run(item, before.first == launch ? before.second : -1);
  });
}

}  // namespace acl
