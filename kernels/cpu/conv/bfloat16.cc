// Dense and grouped convolution in bfloat16: how staging.h's rows are rounded from the input.
#include "kernels/cpu/conv/bfloat16.h"

#include "kernels/cpu/conv/indirection.h"
#include "kernels/cpu/conv/staging.h"

namespace acl {
namespace {

struct Bfloat16ConvPlan {
  Layer layer;
  PhaseGrid phases;
  Staging staging;
  Bfloat16Panels panels;
  Index merges_row;
  DType input_type, residual_type, result_type;  // an input in bfloat16 needs a single part
};

class Bfloat16Stager {
 public:
  using Finisher = Ending;
  static constexpr StepKind kKind = kBfloat16Steps;

  Bfloat16Stager(const Bfloat16ConvPlan& plan, const Context& context, Arena& arena)
      : plan_(plan),
        layer_(plan.layer),
        arithmetic_(plan.panels.arithmetic),
        context_(context),
        copied_(plan.staging.copied(layer_.bank, layer_.planes.window_rows)),
        floats_(layer_.input, copied_, layer_.planes, plan.merges_row,
                plan.input_type == kFloat32 ? plan.staging.max_rows : 0, arena),
        halves_(layer_.input, copied_, layer_.planes, plan.merges_row,
                plan.input_type == kFloat32 ? 0 : plan.staging.max_rows, arena),
        runs_(arena.take<Run>(3 * plan.panels.segments)),
        left_(take_left(
            arena, arithmetic_, plan.staging.max_rows,
            copied_.h * copied_.w / floats_.taps_per_segment() * plan.panels.segment_steps())) {}

  Tensors tensors() const {
    return {layer_.planes,
            float_bytes(plan_.input_type),
            float_bytes(plan_.residual_type),
            float_bytes(plan_.result_type),
            kOutput,
            plan_.input_type == kBfloat16};
  }

  // A segment's last vector may reach into the next, so they are written in order.
  void stage(const Raster& raster, Range places, Index group) {
    const Index depth = plan_.panels.segment_depth, steps = plan_.panels.segment_steps();
    const Index channel = group * layer_.bank.channels;
    const Phase &rows = raster.copied_rows, &columns = raster.copied_columns;
    const Index segments =
        layer_.planes.phase.taps * rows.taps * columns.taps / floats_.taps_per_segment();
    if (plan_.input_type == kFloat32) {
      floats_.build(buffer<float>(context_, kInput), rows, columns, places);
      for (Index segment = 0; segment < segments; ++segment) {
        const Lines lines = {nullptr, channel, places.size(), depth, floats_.segment(segment)};
        round_factor(arithmetic_, kLeftFactor, left_.at(0, segment * steps), lines, true);
      }
      return;
    }
    halves_.build(buffer<Bfloat16>(context_, kInput), rows, columns, places);
    const Factor left = left_;
    const Index whole = depth / (2 * kLanes) * kLanes;
    for (Index row = 0; row < places.size(); ++row) {
      for (Index segment = 0; segment < segments; ++segment) {
        const Bfloat16* values = halves_.segment(segment)[row] + channel;
        Word* target = left.at(row, segment * steps).words;
        for (Index step = 0; step < whole; step += kLanes)
          store(target + step, load<Shorts>(values + 2 * step));
        if (whole < steps)
          store(target + whole, load_first<Shorts>(values + 2 * whole, depth - 2 * whole));
      }
    }
  }

  StepProduct product(const Raster& raster) const {
    const Index taps = floats_.taps_per_segment(), steps = plan_.panels.segment_steps();
    RunList list = {runs_};
    raster.for_each_tap(layer_.planes, taps, [&](Index row, Index column, Index copy, Index shift) {
      const Index y = layer_.planes.bank_row(raster.rows, row);
      const Index segment = (y * layer_.bank.w + raster.columns.tap(column)) / taps;
      list.add({shift * left_.stride + copy * steps, segment * steps, steps});
    });
    const Index count =
        add_low_parts(arithmetic_, runs_, list.count, left_.part_stride, plan_.panels.steps());
    return {left_.words, left_.stride * kWordBytes, {}, 0, 0, runs_, count};
  }

  Factor panel(const Raster&, const Block& block) const {
    return plan_.panels.panel(buffer<Word>(context_, kWeights), block.padded_channel, block.width);
  }

  Ending finisher(const Raster&, const Block& block) const {
    const Index channel = block.output_channel;
    const float* bias = buffer<const float>(context_, kBias);
    return {arithmetic_.unit,
            {channel, block.columns, context_.buffers[kResidual] != nullptr,
             bias ? bias + channel : nullptr, filter_scales(context_, channel), layer_.activation,
             plan_.residual_type, plan_.result_type}};
  }

  void start_sums(StepProduct&, const Ending&, Range, Ints*) const {}

 private:
  const Bfloat16ConvPlan& plan_;
  const Layer& layer_;
  const Arithmetic arithmetic_;
  const Context& context_;
  const FilterBank copied_;
  IndirectionOf<float> floats_;
  IndirectionOf<Bfloat16> halves_;
  Run* runs_;
  Factor left_;
};

void conv_bfloat16(const Bfloat16ConvPlan& plan, Context& context) {
  run_staged<Bfloat16Stager>(plan, context);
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
    const Factor panel = panels.panel(buffer<Word>(context, 1), block.padded_channel, block.width);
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
