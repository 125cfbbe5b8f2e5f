// The gradient of a dense or grouped convolution in its weights: for each tap, the input's channels
// times the cotangent's, summed over the pixels. The cotangent takes the place of the panel.
#include "kernels/cpu/conv/indirection.h"
#include "kernels/cpu/conv/panels.h"
#include "kernels/cpu/conv/slabs.h"
#include "kernels/cpu/gemm/bfloat16.h"
#include "kernels/cpu/gemm/gemm.h"

namespace acl {
namespace {

struct WeightAdjointPlan {
  Image input;
  FilterBank bank;  // dense HWIO; the cotangent is dense too
  Planes planes;
  Arithmetic arithmetic;
  Index merges_row, block_columns, chunk_pixels;
  Index slabs, depth_pieces, block_pieces;
};

// An item has a slab of the pixels, some rows of each segment, and some blocks of filters.
class GradientItem {
 public:
  GradientItem(const WeightAdjointPlan& plan, const Context& context, Arena& arena)
      : plan_(plan),
        context_(context),
        filters_(plan.bank.groups * plan.bank.filters),
        depth_((plan.merges_row ? plan.bank.w : 1) * plan.bank.channels),
        segments_(plan.bank.h * plan.bank.w * plan.bank.channels / depth_),
        max_rows_(ceil_div(depth_, plan.depth_pieces)),
        max_steps_(plan.arithmetic.steps(plan.chunk_pixels)),
        indirection_(plan.input, plan.bank, plan.planes, plan.merges_row, plan.chunk_pixels, arena),
        panel_(arena.take<float>(2 * max_steps_ * plan.block_columns)),
        targets_(arena.take<float*>(max_rows_)),
        left_(take_left(arena, plan.arithmetic, segments_ * max_rows_, max_steps_)) {}

  Index size() const { return segments_ * depth_ * filters_; }

  void run(Index item) {
    const UnitScope scope(plan_.arithmetic.unit);
    const Phase* phases = buffer<const Phase>(context_, kWindowPhases);
    const Index pieces = plan_.depth_pieces * plan_.block_pieces;
    const Index total = plan_.planes.images(plan_.input) * phases[0].outputs * phases[1].outputs;
    const Range pixels = piece_of(total, plan_.slabs, item / pieces);
    const Range blocks = piece_of(Block::count(plan_.bank, plan_.block_columns), plan_.block_pieces,
                                  item % pieces / plan_.depth_pieces);
    rows_ = piece_of(depth_, plan_.depth_pieces, item % plan_.depth_pieces);
    float* sum = slab_sum(context_, item / pieces, size());
    for (Index r = 0; r < rows_.size(); ++r) targets_[r] = sum + (rows_.begin + r) * filters_;

    for_each_whole_chunk(
        pixels, plan_.chunk_pixels, plan_.arithmetic.whole_depth(), [&](Range part) {
          indirection_.build(buffer<const float>(context_, kImages), phases[0], phases[1], part);
          for (Index index = blocks.begin; index < blocks.end; ++index) {
            const Block block(plan_.bank, plan_.block_columns, index);
            const Lines cotangent = {buffer<const float>(context_, kCotangent) +
                                         part.begin * filters_ + block.output_channel,
                                     filters_, part.size(), block.columns};
            const bool adds = part.begin > pixels.begin;
            if (plan_.arithmetic.parts == 0) {
              multiply_floats(block, cotangent, adds);
              continue;
            }
            if (index == blocks.begin || block.first == 0) round_input(block, part.size());
            multiply_bfloat16(block, cotangent, adds);
          }
        });
  }

 private:
  Index first_channel(const Block& block) const {
    return block.group * plan_.bank.channels + rows_.begin;
  }

  Index offset_of(Index segment, const Block& block) const {
    return segment * depth_ * filters_ + block.output_channel;
  }

  void multiply_floats(const Block& block, Lines cotangent, bool adds) const {
    for (Index p = 0; p < cotangent.count; ++p)
      pack_row(panel_ + p * block.width, cotangent[p], block.columns);
    Product product = {};
    product.panels = &panel_, product.start = kZeroRow;
    product.rows = rows_.size(), product.columns = block.columns, product.depth = cotangent.count;
    product.targets = targets_, product.addends = adds ? targets_ : nullptr;
    product.input_offset = first_channel(block);
    for (Index segment = 0; segment < segments_; ++segment) {
      product.inputs = indirection_.segment(segment);
      product.addend_offset = product.target_offset = offset_of(segment, block);
      multiply_transposed(product);
    }
  }

  void round_input(const Block& block, Index pixels) const {
    for (Index segment = 0; segment < segments_; ++segment) {
      const Lines lines = {nullptr, first_channel(block), pixels, rows_.size(),
                           indirection_.segment(segment)};
      round_factor(plan_.arithmetic, kLeftFactor, left_.at(segment * rows_.size(), 0), lines,
                   false);
    }
  }

  void multiply_bfloat16(const Block& block, Lines cotangent, bool adds) const {
    const Index steps = plan_.arithmetic.steps(cotangent.count);
    const Factor panel = Factor::panel(plan_.arithmetic.unit, reinterpret_cast<Word*>(panel_),
                                       block.width, steps, plan_.arithmetic.parts);
    round_factor(plan_.arithmetic, kRightFactor, panel, cotangent, false);
    const unsigned rows = rows_.size();
    const Ending ending(plan_.arithmetic.unit, {0, block.columns, adds});
    RoundedProduct(plan_.arithmetic, left_, panel, steps)
        .finish({0, segments_ * rows}, ending, nullptr, [&](unsigned row) {
          float* target = targets_[row % rows] + offset_of(row / rows, block);
          return std::pair(target, target);
        });
  }

  const WeightAdjointPlan& plan_;
  const Context& context_;
  Index filters_, depth_, segments_, max_rows_, max_steps_;
  Indirection indirection_;
  float* panel_;
  float** targets_;
  Factor left_;
  Range rows_ = {};
};

void conv_weight_adjoint(const WeightAdjointPlan& plan, Context& context) {
  Arena sizing(nullptr);
  const GradientItem measured(plan, context, sizing);
  const Index items = plan.slabs * plan.depth_pieces * plan.block_pieces;
  parallel_for(context, items, sizing.used(), [&](Index item, void* scratch) {
    Arena arena(scratch);
    GradientItem(plan, context, arena).run(item);
  });
  add_slabs(context, plan.slabs, measured.size());
}
ACL_KERNEL(conv_weight_adjoint);

}  // namespace
}  // namespace acl
