// space_to_batch and batch_to_space when the block and the margins are only known at run time.
#include "kernels/cpu/movement/strided_copy.h"

namespace acl {
namespace {

struct TracedSpaceBatchPlan {
  Image space, blocks;
  Index to_batch, element_bytes;
  Byte fill[16];
};

struct Geometry {
  std::int32_t block_height, block_width, top, bottom, left, right;

  bool turns(const Image& space, const Image& blocks) const {
    return block_height >= 1 && block_width >= 1 && std::min({top, bottom, left, right}) >= 0 &&
           Index(block_height) * block_width == blocks.n / space.n &&
           space.h + top + bottom == blocks.h * block_height &&
           space.w + left + right == blocks.w * block_width;
  }
};

// Buffers: source, geometry; destination.
void traced_space_batch(const TracedSpaceBatchPlan& plan, Context& context) {
  const Byte* src = buffer<const Byte>(context, 0);
  const Geometry geometry = *buffer<const Geometry>(context, 1);
  Byte* dst = buffer<Byte>(context, 2);
  const Image &space = plan.space, &blocks = plan.blocks;
  const Image &from = plan.to_batch ? space : blocks, &to = plan.to_batch ? blocks : space;
  const Index size = plan.element_bytes;
  const FillPattern fill(plan.fill);
  if (!geometry.turns(space, blocks)) {
    return PieceMover<true>::move(dst, 0, fill.bytes, 0, 1, to.n * to.h * to.w * to.c * size);
  }

  const bool interleaved = space.c_stride == 1 && blocks.c_stride == 1;
  const Index planes = interleaved ? 1 : space.c, unit = interleaved ? space.c * size : size;
  const Index block_height = geometry.block_height, block_width = geometry.block_width;
  const auto move_row = [&](Index image, Index plane, Index padded_y) {
    const Index y = padded_y - geometry.top;
    for (Index phase = 0; phase < block_width; ++phase) {
      const Index batch = (padded_y % block_height * block_width + phase) * space.n + image;
      const Index in_blocks = blocks.at(batch, padded_y / block_height, 0, plane);
      const auto column = [&](Index x) { return ceil_div(x - phase, block_width); };
      const Index first = column(geometry.left);
      const Index count = y >= 0 && y < space.h ? column(geometry.left + space.w) - first : 0;
      if (plan.to_batch && count < blocks.w) {
        PieceMover<true>::move(dst + in_blocks * size, 0, fill.bytes, 0, 1, blocks.w * unit);
      }
      if (count == 0) continue;
      Index offsets[] = {space.at(image, y, first * block_width + phase - geometry.left, plane),
                         in_blocks + first * blocks.w_stride};
      Index steps[] = {block_width * space.w_stride, blocks.w_stride};
      PieceMover<false>::move(dst + offsets[plan.to_batch] * size, steps[plan.to_batch] * size,
                              src + offsets[!plan.to_batch] * size, steps[!plan.to_batch] * size,
                              count, unit);
    }
  };
  const Index height = blocks.h * block_height;
  const Index grain = ceil_div(64 << 10, from.w * unit);
  parallel_ranges(context, space.n * planes * height, grain, [&](Index begin, Index end) {
    for (Index row = begin; row < end; ++row) {
      move_row(row / height / planes, row / height % planes, row % height);
    }
  });
}
ACL_KERNEL(traced_space_batch);

}  // namespace
}  // namespace acl
