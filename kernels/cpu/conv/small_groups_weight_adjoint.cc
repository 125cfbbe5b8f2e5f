// The gradient in its weights of a convolution in small groups; see group_vector.h. A *row* is one
// channel of one tap, for every group.
#include "kernels/cpu/conv/group_vector.h"
#include "kernels/cpu/conv/indirection.h"
#include "kernels/cpu/conv/slabs.h"

namespace acl {
namespace {

constexpr int kMostRows = kVectorRegisters >= 32 ? 9 : 6;  // each has a sum and a shuffle

struct SmallGroupsAdjointPlan {
  Image input;
  FilterBank bank;  // dense HWIO; the cotangent is dense too
  Planes planes;
  Index chunk_pixels, slabs, block_pieces;
};

// Some pixels, and the gradient that they add to.
struct Chunk {
  const Indirection& inputs;
  const float* cotangent;
  Index pixels;
  float* gradient;
  bool is_first;
};

template <int kRows, bool kIsNear>
__attribute__((noinline)) void add_rows(const Chunk& chunk, const FilterBank& bank,
                                        const GroupVector& vector, Ints first_channels, int row) {
  const Index pitch = bank.channel_stride, channel = vector.channels.begin;
  const float* cotangent = chunk.cotangent + vector.filters.begin;
  float* target = chunk.gradient + row * pitch + vector.filters.begin;
  vector.with_lanes([&](Index channels, Index filters) ACL_LAMBDA {
    Floats sums[kRows];
    LanePicker<kIsNear> picks[kRows];
    const float* const* inputs[kRows];
    ACL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      sums[r] = chunk.is_first ? Floats{} : load_first<Floats>(target + r * pitch, filters);
      picks[r] = LanePicker<kIsNear>(first_channels + (row + r) % int(bank.channels));
      inputs[r] = chunk.inputs.segment((row + r) / int(bank.channels));
    }
    for (Index p = 0; p < chunk.pixels; ++p) {
      const Floats change = load_first<Floats>(cotangent + p * pitch, filters);
      ACL_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Floats values = load_first<Floats>(inputs[r][p] + channel, channels);
        sums[r] = multiply_add(picks[r](values), change, sums[r]);
      }
    }
    ACL_UNROLL
    for (int r = 0; r < kRows; ++r) store_first(target + r * pitch, sums[r], filters);
  });
}

void small_groups_weight_adjoint(const SmallGroupsAdjointPlan& plan, Context& context) {
  const FilterBank& bank = plan.bank;
  const Phase* phases = buffer<const Phase>(context, kWindowPhases);
  const Index rows = bank.h * bank.w * bank.channels, size = rows * bank.channel_stride;
  const Index total = plan.planes.images(plan.input) * phases[0].outputs * phases[1].outputs;
  const Ints first_channels = GroupVector::first_channels(bank);
  Arena sizing(nullptr);
  const Indirection measured(plan.input, bank, plan.planes, false, plan.chunk_pixels, sizing);

  const Index items = plan.slabs * plan.block_pieces;
  parallel_for(context, items, sizing.used(), [&](Index item, void* scratch) {
    Arena arena(scratch);
    Indirection inputs(plan.input, bank, plan.planes, false, plan.chunk_pixels, arena);
    const Index slab = item / plan.block_pieces;
    const Range vectors =
        piece_of(GroupVector::count(bank), plan.block_pieces, item % plan.block_pieces);
    const Range mine = piece_of(total, plan.slabs, slab);
    for_each_chunk(mine, plan.chunk_pixels, [&](Range pixels) {
      inputs.build(buffer<const float>(context, kImages), phases[0], phases[1], pixels);
      const float* cotangent =
          buffer<const float>(context, kCotangent) + pixels.begin * bank.channel_stride;
      const Chunk chunk{inputs, cotangent, pixels.size(), slab_sum(context, slab, size),
                        pixels.begin == mine.begin};
      for (Index index = vectors.begin; index < vectors.end; ++index) {
        const GroupVector vector(bank, index);
        for_each_even_tile<kMostRows>(rows, [&](Range tile) ACL_LAMBDA {
          with_constant<1, kMostRows>(tile.size(), [&](auto height) {
            GroupVector::with_nearness(bank, [&](auto is_near) {
              add_rows<decltype(height)::value, decltype(is_near)::value>(
                  chunk, bank, vector, first_channels, tile.begin);
            });
          });
        });
      }
    });
  });
  add_slabs(context, plan.slabs, size);
}
ACL_KERNEL(small_groups_weight_adjoint);

}  // namespace
}  // namespace acl
