// Packs 8-bit weights as panels.h lays them out.
#include "kernels/cpu/quantized/panels.h"

namespace acl {
namespace {

struct Int8PackPlan {
  FilterBank bank;
  PanelLayout panels;
  Index flip, values_per_step;
};

template <int kValues>
void pack_panel(Ints* panel, const Int8PackPlan& plan, const Context& context, Index first_y,
                Index first_x, const Block& block) {
  constexpr int kBits = 32 / kValues;
  const FilterBank bank = plan.bank;
  const Index vectors = block.width / kLanes;
  const Byte* weights = buffer<const Byte>(context, 0);
  const std::int32_t* origins = buffer<const std::int32_t>(context, 1) + block.output_channel;
  const Ints flip = splat<Ints>(plan.flip);
  Ints totals[kBlockVectors] = {};
  Index y = first_y, x = first_x, channel = 0;
  const Factor rows = plan.panels.rows_of(panel, block);
  for (Index step = 1; step <= plan.panels.max_steps; ++step) {
    const Byte* sources[kValues] = {};
    for (int i = 0; i < kValues && y < bank.h; ++i) {
      sources[i] = weights + bank.at(block.group, y, x, channel, block.first);
      __builtin_prefetch(sources[i] + 16 * bank.channel_stride);
      if (++channel < bank.channels) continue;
      channel = 0, x += plan.panels.tap_step_x;
      if (x >= bank.w) x = first_x, y += plan.panels.tap_step_y;
    }
    for_each_vector(block.columns, [&](Index first, Index lanes) ACL_LAMBDA {
      Words word = {};
      Ints total = totals[first / kLanes];
      ACL_UNROLL
      for (int i = 0; i < kValues; ++i) {
        if (!sources[i]) break;
        const Ints value =
            (load_as_ints(sources[i] + first, lanes) ^ flip) - load<Ints>(origins + first);
        total += value;
        word |= (Words(value) & ((1 << kBits) - 1)) << (i * kBits);
      }
      totals[first / kLanes] = total;
      store(rows.vector_at(step, first), word);
    });
  }
  for (int v = 0; v < vectors; ++v) store(rows.vector_at(0, v * kLanes), totals[v]);
}

// Buffers: weights; what to subtract from each filter's, once they are unsigned; panels.
void int8_pack(const Int8PackPlan& plan, Context& context) {
  const FilterBank& bank = plan.bank;
  const Index blocks = Block::count(bank, kBlockColumns);
  const Index sets_x = std::min(plan.panels.tap_step_x, bank.w);
  const Index sets = std::min(plan.panels.tap_step_y, bank.h) * sets_x;
  const Index grain = ceil_div(1 << 10, plan.panels.max_steps);
  parallel_ranges(context, sets * blocks, grain, [&](Index begin, Index end) {
    for (Index item = begin; item < end; ++item) {
      const Block block(bank, kBlockColumns, item % blocks);
      const Index y = item / blocks / sets_x, x = item / blocks % sets_x;
      Ints* panel = buffer<Ints>(context, 2) + plan.panels.offset(bank, y, x, block);
      (plan.values_per_step == 4 ? pack_panel<4> : pack_panel<2>)(panel, plan, context, y, x,
                                                                  block);
    }
  });
}
ACL_KERNEL(int8_pack);

}  // namespace
}  // namespace acl
