// The gradient of a dense or grouped convolution in its weights: for each tap, the input's channels
// times the cotangent's, summed over the pixels. The cotangent takes the place of the panel.
#include "kernels/cpu/conv/indirection.h"
#include "kernels/cpu/conv/panels.h"
#include "kernels/cpu/conv/slabs.h"
#include "kernels/cpu/gemm/gemm.h"

namespace acl {
namespace {

struct WeightAdjointPlan {
  Image input;
  FilterBank bank;  // dense HWIO; the cotangent is dense too
  Planes planes;
  Index merges_row, block_columns, chunk_pixels;
  Index slabs, depth_pieces, block_pieces;
};

struct Workspace {
  Indirection indirection;
  float* panel;
  float** targets;

  Workspace(const WeightAdjointPlan& plan, Index max_rows, Arena& arena)
      : indirection(plan.input, plan.bank, plan.planes, plan.merges_row, plan.chunk_pixels, arena),
        panel(arena.take<float>(plan.chunk_pixels * plan.block_columns)),
        targets(arena.take<float*>(max_rows)) {}
};

void conv_weight_adjoint(const WeightAdjointPlan& plan, Context& context) {
  const FilterBank& bank = plan.bank;
  const Phase* phases = buffer<const Phase>(context, kWindowPhases);
  const Index filters = bank.groups * bank.filters;
  const Index depth = (plan.merges_row ? bank.w : 1) * bank.channels;
  const Index segments = bank.h * bank.w * bank.channels / depth, size = segments * depth * filters;
  const Index max_rows = ceil_div(depth, plan.depth_pieces);
  Arena sizing(nullptr);
  const Workspace measured(plan, max_rows, sizing);

  const Index pieces = plan.depth_pieces * plan.block_pieces;
  parallel_for(context, plan.slabs * pieces, sizing.used(), [&](Index item, void* scratch) {
    Arena arena(scratch);
    Workspace space(plan, max_rows, arena);
    const Range pixels =
        piece_of(plan.planes.images(plan.input) * phases[0].outputs * phases[1].outputs, plan.slabs,
                 item / pieces);
    const Range rows = piece_of(depth, plan.depth_pieces, item % plan.depth_pieces);
    const Range blocks = piece_of(Block::count(bank, plan.block_columns), plan.block_pieces,
                                  item % pieces / plan.depth_pieces);
    float* sum = slab_sum(context, item / pieces, size);
    for (Index r = 0; r < rows.size(); ++r) space.targets[r] = sum + (rows.begin + r) * filters;

    Product product = {};
    product.panels = &space.panel, product.rows = rows.size();
    product.start = kZeroRow, product.targets = space.targets;
    for_each_chunk(pixels, plan.chunk_pixels, [&](Range part) {
      product.depth = part.size();
      space.indirection.build(buffer<const float>(context, kImages), phases[0], phases[1], part);
      for (Index index = blocks.begin; index < blocks.end; ++index) {
        const Block block(bank, plan.block_columns, index);
        const float* cotangent =
            buffer<const float>(context, kCotangent) + part.begin * filters + block.output_channel;
        for (Index p = 0; p < part.size(); ++p)
          pack_row(space.panel + p * block.width, cotangent + p * filters, block.columns);
        product.columns = block.columns;
        product.input_offset = block.group * bank.channels + rows.begin;
        for (Index segment = 0; segment < segments; ++segment) {
          product.inputs = space.indirection.segment(segment);
          product.addend_offset = product.target_offset =
              segment * depth * filters + block.output_channel;
          multiply_transposed(product);
        }
      }
      product.addends = space.targets;
    });
  });
  add_slabs(context, plan.slabs, size);
}
ACL_KERNEL(conv_weight_adjoint);

}  // namespace
}  // namespace acl
