// Dense and grouped convolution in bfloat16. An item is some output pixels of one phase and some
// blocks of filters. It rounds each pixel's window into a row of its own, since AMX loads rows at
// one stride.
#include "kernels/cpu/conv/bfloat16.h"

#include "kernels/cpu/conv/indirection.h"

namespace acl {
namespace {

struct Bfloat16ConvPlan {
  Layer layer;
  PhaseGrid phases;
  Bfloat16Panels panels;
  Index merges_row, pixel_pieces, max_pixels, block_pieces;
  Index takes_bfloat16, gives_bfloat16;  // in place of float32; the first needs a single part
};

// Segments that follow one another both in a pixel's row and in a panel, in steps.
struct Run {
  Index in_row, in_panel, steps;
};

class Bfloat16ConvItem {
 public:
  Bfloat16ConvItem(const Bfloat16ConvPlan& plan, const Context& context, Arena& arena)
      : plan_(plan),
        layer_(plan.layer),
        arithmetic_(plan.panels.arithmetic),
        context_(context),
        floats_(layer_.input, layer_.bank, layer_.planes, plan.merges_row,
                plan.takes_bfloat16 ? 0 : plan.max_pixels, arena),
        halves_(layer_.input, layer_.bank, layer_.planes, plan.merges_row,
                plan.takes_bfloat16 ? plan.max_pixels : 0, arena),
        runs_(arena.take<Run>(plan.panels.segments)),
        ends_(arena.take<RowEnd>(plan.max_pixels)),
        patches_(take_left(arena, arithmetic_, plan.max_pixels,
                           plan.panels.segments * plan.panels.segment_steps())) {}

  void run(const Share& share) {
    const UnitScope scope(arithmetic_.unit);
    if (plan_.takes_bfloat16) {
      halves_.build(buffer<Bfloat16>(context_, kInput), share.rows, share.columns, share.pixels);
    } else {
      floats_.build(buffer<float>(context_, kInput), share.rows, share.columns, share.pixels);
    }
    const Index segments = find_runs(share);
    point_at_ends(share);
    for (Index index = share.blocks.begin; index < share.blocks.end; ++index) {
      const Block block(layer_.bank, kSumColumns, index);
      if (index == share.blocks.begin || block.first == 0)
        write_patches(segments, share.pixels.size(), block.group * layer_.bank.channels);
      run_block(block, share.pixels.size());
    }
  }

 private:
  Index result_bytes() const { return plan_.gives_bfloat16 ? sizeof(Bfloat16) : sizeof(float); }

  // Returns how many segments the phase has. If it has none, an empty run makes the sums zero.
  Index find_runs(const Share& share) {
    const Index taps = floats_.taps_per_segment(), steps = plan_.panels.segment_steps();
    const Index per_row = share.columns.taps / taps;
    const Index segments = layer_.planes.phase.taps * share.rows.taps * per_row;
    runs_[0] = {}, run_count_ = 1;
    for (Index segment = 0; segment < segments; ++segment) {
      const Index y = layer_.planes.bank_row(share.rows, segment / per_row);
      const Index first = (y * layer_.bank.w + share.columns.tap(segment % per_row)) / taps * steps;
      Run& last = runs_[run_count_ - 1];
      if (segment > 0 && first == last.in_panel + last.steps) {
        last.steps += steps;
      } else {
        runs_[segment > 0 ? run_count_++ : 0] = {segment * steps, first, steps};
      }
    }
    return segments;
  }

  void point_at_ends(const Share& share) {
    const Phase &rows = share.rows, &columns = share.columns;
    const float* residual = buffer<const float>(context_, kResidual);
    for_each_row(rows, columns, share.pixels, [&](Index image, Index y, Range xs, Index first) {
      const Index plane = layer_.planes.output(image);
      for (Index x = xs.begin; x < xs.end; ++x) {
        const auto at = [&](const Image& shape) {
          return shape.at(plane, rows.output(y), columns.output(x));
        };
        ends_[first++] = {buffer<Byte>(context_, kOutput) + at(layer_.output) * result_bytes(),
                          residual ? residual + at(layer_.residual) : nullptr};
      }
    });
  }

  // A segment's last vector may reach into the next, so they are written in order.
  void write_patches(Index segments, Index pixels, Index channel) const {
    const Index depth = plan_.panels.segment_depth, steps = plan_.panels.segment_steps();
    for (Index segment = 0; segment < segments; ++segment) {
      const Rounded target = patches_.at(0, segment * steps);
      if (!plan_.takes_bfloat16) {
        const Lines lines = {nullptr, channel, pixels, depth, floats_.segment(segment)};
        round_factor(arithmetic_, kLeftFactor, target, lines, true);
        continue;
      }
      for (Index pixel = 0; pixel < pixels; ++pixel) {
        const Bfloat16* values = halves_.segment(segment)[pixel] + channel;
        for (Index step = 0; step < steps; step += kLanes) {
          store(target.at(pixel, step).words,
                load_first<Shorts>(values + 2 * step, depth - 2 * step));
        }
      }
    }
  }

  void run_block(const Block& block, Index pixels) const {
    const Index channel = block.output_channel;
    const float* bias = buffer<const float>(context_, kBias);
    const Ending ending = {block.columns, bias ? bias + channel : nullptr,
                           filter_scales(context_, channel), layer_.activation,
                           bool(plan_.gives_bfloat16)};
    const Rounded panel =
        plan_.panels.panel(buffer<Word>(context_, kWeights), block.padded_channel, block.width);
    Upcoming upcoming =
        fetch_meanwhile(arithmetic_.unit, Bfloat16Panels::following(panel, arithmetic_.parts),
                        block.width / kLanes, pixels);
    for_each_group(arithmetic_.unit, pixels, [&](Range group) {
      alignas(64) float sums[kMostGroupRows * kSumColumns];
      RowEnd ends[kMostGroupRows];
      for (Index r = 0; r < group.size(); ++r) {
        const RowEnd pixel = ends_[group.begin + r];
        ends[r] = {static_cast<Byte*>(pixel.target) + channel * result_bytes(),
                   pixel.addend ? pixel.addend + channel : nullptr};
        for (Index i = 0; i < block.columns; i += 16) {  // they arrive behind the arithmetic
          __builtin_prefetch(static_cast<Byte*>(ends[r].target) + i * result_bytes(), 1);
          if (pixel.addend) __builtin_prefetch(ends[r].addend + i);
        }
      }
      for (Index i = 0; i < run_count_; ++i) {
        const Run& run = runs_[i];
        multiply_rounded(arithmetic_, patches_.at(group.begin, run.in_row),
                         panel.at(run.in_panel, 0), group.size(), run.steps, sums, i > 0, upcoming);
      }
      finish_sums(arithmetic_, ending, sums, ends, group.size());
    });
  }

  const Bfloat16ConvPlan& plan_;
  const Layer& layer_;
  const Arithmetic arithmetic_;
  const Context& context_;
  IndirectionOf<float> floats_;
  IndirectionOf<Bfloat16> halves_;
  Run* runs_;
  Index run_count_ = 0;
  RowEnd* ends_;
  Rounded patches_;
};

void conv_bfloat16(const Bfloat16ConvPlan& plan, Context& context) {
  run_items<Bfloat16ConvItem>(plan, context, Block::count(plan.layer.bank, kSumColumns));
}
ACL_KERNEL(conv_bfloat16);

struct Bfloat16PackPlan {
  FilterBank bank;
  Bfloat16Panels panels;
};

// Buffers: weights; panels.
void pack_bfloat16(const Bfloat16PackPlan& plan, Context& context) {
  const FilterBank& bank = plan.bank;
  const Bfloat16Panels& panels = plan.panels;
  const Index taps = panels.segment_depth / bank.channels;
  ACL_ASSERT(taps == 1 || bank.w_stride == bank.channels * bank.channel_stride);
  parallel_ranges(context, Block::count(bank, kSumColumns), 1, [&](Index index, Index) {
    const Block block(bank, kSumColumns, index);
    const Rounded panel = panels.panel(buffer<Word>(context, 1), block.padded_channel, block.width);
    for (Index segment = 0; segment < panels.segments; ++segment) {
      const Index tap = segment * taps;
      const Index first = bank.at(block.group, tap / bank.w, tap % bank.w, 0, block.first);
      round_matrix(panels.arithmetic, kRightFactor, panel.at(segment * panels.segment_steps(), 0),
                   buffer<const float>(context, 0) + first, block.columns, bank.filter_stride,
                   panels.segment_depth, bank.channel_stride);
    }
  });
}
ACL_KERNEL(pack_bfloat16);

}  // namespace
}  // namespace acl
