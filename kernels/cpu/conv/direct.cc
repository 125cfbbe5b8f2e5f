// Dense and grouped convolution as an indirect matrix product. An item is some output pixels of one
// phase and some blocks of filters. Weights that are not packed already are packed a chunk at a
// time, by the thread that is about to use them.
#include "kernels/cpu/conv/indirection.h"
#include "kernels/cpu/conv/panels.h"
#include "kernels/cpu/gemm/gemm.h"
#include "kernels/cpu/norm/rescale.h"

namespace acl {
namespace {

struct ConvPlan {
  Layer layer;
  PhaseGrid phases;
  Index is_packed, fetches_weights, merges_row, block_columns;
  Index chunk_segments, chunk_depth;  // the part of a panel that stays in cache while rows pass
  Index pixel_pieces, max_pixels, block_pieces;
  Index rescales_input;  // as it reads it, which takes a window of one pixel and no padding
  Rescaling rescaling;
};

enum RescalingBuffer { kInputCentre = kShift + 1, kInputScale, kInputShift };

class ConvItem {
 public:
  ConvItem(const ConvPlan& plan, const Context& context, Arena& arena)
      : plan_(plan),
        layer_(plan.layer),
        context_(context),
        indirection_(layer_.input, layer_.bank, layer_.planes, plan.merges_row, plan.max_pixels,
                     arena),
        destinations_(plan.max_pixels, arena),
        partial_rows_(arena.take<float*>(plan.max_pixels)),
        partials_(arena.take<float>(plan.max_pixels * plan.block_columns)),
        bias_(arena.take<float>(plan.block_columns)),
        panels_(arena.take<const float*>(plan.chunk_segments)),
        chunk_(arena.take<float>(
            plan.is_packed ? 0 : plan.chunk_segments * plan.chunk_depth * plan.block_columns)),
        rescaled_stride_(round_up(layer_.input.c, 16) | 16),
        rescaled_(arena.take<float>(plan.rescales_input * plan.max_pixels * rescaled_stride_)) {}

  void run(const Share& share) {
    const Phase &rows = share.rows, &columns = share.columns;
    const Range pixels = share.pixels, blocks = share.blocks;
    lookahead_ = look_past(layer_.streams, context_, share.item, share.items);
    indirection_.build(buffer<const float>(context_, kInput), rows, columns, pixels);
    if (plan_.rescales_input) rescale_input(share);
    destinations_.build(layer_, context_, share);
    for (Index i = 0; i < pixels.size(); ++i)
      partial_rows_[i] = partials_ + i * plan_.block_columns;
    for (Index index = blocks.begin; index < blocks.end; ++index) {
      run_block(rows, columns, pixels.size(), Block(layer_.bank, plan_.block_columns, index));
    }
  }

 private:
  // Rescales the share's pixels into scratch memory, where the products then read them.
  void rescale_input(const Share& share) {
    ACL_ASSERT(share.rows.taps == 1 && share.columns.taps == 1 && plan_.phases.size() == 1);
    const ChannelVectors vectors{buffer<float>(context_, kInputCentre),
                                 buffer<float>(context_, kInputScale),
                                 buffer<float>(context_, kInputShift)};
    const Index step = share.columns.stride * layer_.input.w_stride;
    for_each_row(share.rows, share.columns, share.pixels, [&](Index, Index, Range xs, Index first) {
      rescale_pixels(
          plan_.rescaling, vectors,
          {share.pixels.begin + first, xs.size(), layer_.input.c, indirection_.segment(0)[first],
           step, nullptr, rescaled_ + first * rescaled_stride_, rescaled_stride_});
    });
    indirection_.point_at_copy(rescaled_, rescaled_stride_, share.pixels.size());
  }

  void run_block(const Phase& rows, const Phase& columns, Index pixels, const Block& block) {
    const float* bias = buffer<const float>(context_, kBias);
    pack_row(bias_, bias ? bias + block.output_channel : nullptr, block.columns);
    const Index per_row = columns.taps / indirection_.taps_per_segment();
    const Index segments = layer_.planes.phase.taps * rows.taps * per_row;
    const Index depth = segments ? indirection_.taps_per_segment() * layer_.bank.channels : 0;

    Product product = {};
    product.inputs_stride = indirection_.stride(), product.panels = panels_;
    product.rows = pixels, product.columns = block.columns;
    product.start = bias_, product.targets = partial_rows_;
    for (Index segment = 0, k = 0;;) {
      product.inputs = indirection_.segment(segment);
      product.input_offset = block.group * layer_.bank.channels + k;
      product.segments = std::min(plan_.chunk_segments, segments - segment);
      product.depth = std::min(plan_.chunk_depth, depth - k);
      for (Index s = 0; s < product.segments; ++s) {
        const Index y = layer_.planes.bank_row(rows, (segment + s) / per_row);
        const Index x = columns.tap((segment + s) % per_row);
        panels_[s] = panel(block, y, x, {k, k + product.depth}, s);
      }
      if (plan_.fetches_weights && segments) {
        const Index size = product.depth * block.width;
        lookahead_.weights = FetchRange::of(panels_[product.segments - 1] + size,
                                            product.segments * size * sizeof(float));
      }
      k += product.depth;
      if (k == depth) k = 0, segment += product.segments;
      if (segment == segments) break;
      multiply(product, lookahead_);
      product.start = partials_, product.start_stride = plan_.block_columns;
    }
    product.scales = filter_scales(context_, block.output_channel);
    product.addends = context_.buffers[kResidual] ? destinations_.addends : nullptr;
    product.targets = destinations_.targets, product.activation = layer_.activation;
    product.addend_offset = product.target_offset = block.output_channel;
    multiply(product, lookahead_);
  }

  // The panel's rows for part of the segment that starts at tap (y, x).
  const float* panel(const Block& block, Index y, Index x, Range depth, Index slot) {
    const FilterBank& bank = layer_.bank;
    const float* weights = buffer<const float>(context_, kWeights);
    if (plan_.is_packed) {
      return weights + block.padded_channel * bank.h * bank.w * bank.channels +
             ((y * bank.w + x) * bank.channels + depth.begin) * block.width;
    }
    float* rows = chunk_ + slot * depth.size() * block.width;
    if (!plan_.merges_row) pack_rows(rows, weights, bank, block, y, x, depth);
    for (x = 0; plan_.merges_row && x < bank.w; ++x) {
      pack_rows(rows + x * bank.channels * block.width, weights, bank, block, y, x,
                {0, bank.channels});
    }
    return rows;
  }

  const ConvPlan& plan_;
  const Layer& layer_;
  const Context& context_;
  Indirection indirection_;
  Destinations destinations_;
  float** partial_rows_;
  float *partials_, *bias_;
  const float** panels_;
  float* chunk_;
  Index rescaled_stride_;  // an odd number of cache lines, to spread a tile over the cache's sets
  float* rescaled_;
  Lookahead lookahead_;
};

void conv(const ConvPlan& plan, Context& context) {
  run_items<ConvItem>(plan, context, Block::count(plan.layer.bank, plan.block_columns));
}
ACL_KERNEL(conv);

struct PackPlan {
  FilterBank bank;
  Index block_columns;
};

// Buffers: weights; panels.
void pack_panels(const PackPlan& plan, Context& context) {
  const FilterBank& bank = plan.bank;
  parallel_ranges(context, Block::count(bank, plan.block_columns), 1, [&](Index index, Index) {
    const Block block(bank, plan.block_columns, index);
    float* rows =
        buffer<float>(context, 1) + block.padded_channel * bank.h * bank.w * bank.channels;
    for (Index tap = 0; tap < bank.h * bank.w; ++tap, rows += bank.channels * block.width) {
      pack_rows(rows, buffer<const float>(context, 0), bank, block, tap / bank.w, tap % bank.w,
                {0, bank.channels});
    }
  });
}
ACL_KERNEL(pack_panels);

}  // namespace
}  // namespace acl
