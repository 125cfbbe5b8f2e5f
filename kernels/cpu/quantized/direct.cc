// Dense and grouped 8-bit convolution as a matrix product. An item is some output pixels of one
// phase and some blocks of filters.
//
// Pairs have their zero points taken off as they are widened. Quads have no room for that, so
//   sum((x - zx) * (w - zw)) = sum(x * w) - zx * sum(w) - zw * sum(x - zx)
// and the last two terms go into the values that the sums start from.
#include "kernels/cpu/gemm/steps.h"
#include "kernels/cpu/quantized/gemm.h"
#include "kernels/cpu/quantized/patches.h"

namespace acl {
namespace {

// There is a panel for each set of taps that a phase can meet, and each block. Its first row holds
// the sum of each filter's weights. The steps follow, in the order [tap row][tap column][channel],
// and then zeros.
struct PanelLayout {
  Index tap_step_y, tap_step_x, max_steps;

  // In vectors.
  Index offset(const FilterBank& bank, Index first_y, Index first_x, const Block& block) const {
    const Index set = first_y * std::min(tap_step_x, bank.w) + first_x;
    const Index channels = bank.groups * round_up(bank.filters, kLanes);
    return (set * channels + block.padded_channel) / kLanes * (max_steps + 1);
  }
};

struct Int8ConvPlan {
  Int8Layer layer;
  PhaseGrid phases;
  PanelLayout panels;
  MatrixUnit unit;     // all but vector dot products need patches
  Index patch_stride;  // in bytes; zero if the input's pixels are the rows as they stand
  Index pixel_pieces, max_pixels, block_pieces;
};

class Int8ConvItem {
 public:
  Int8ConvItem(const Int8ConvPlan& plan, const Context& context, Arena& arena)
      : plan_(plan),
        layer_(plan.layer),
        context_(context),
        pixels_{arena.take<Byte*>(plan.max_pixels), arena.take<const Byte*>(plan.max_pixels)},
        inputs_(arena.take<const Byte*>(plan.max_pixels)),
        row_sums_(arena.take<std::uint32_t>(plan.max_pixels)),
        patches_(
            arena.take<Byte>(round_up(plan.max_pixels, granule(plan.unit)) * plan.patch_stride)) {}

  void run(const Share& share) {
    const UnitScope scope(plan_.unit);
    const Phase &rows = share.rows, &columns = share.columns;
    const Range pixels = share.pixels, blocks = share.blocks;
    const Byte* data = buffer<const Byte>(context_, kInput);
    for_each_row(rows, columns, pixels, [&](Index image, Index y, Range xs, Index first) {
      (pixels_ + first)
          .point(layer_, context_, image, rows.output(y), columns.output(xs.begin),
                 columns.output_step, xs.size());
      const bool is_copied = plan_.patch_stride;
      const Byte* row =
          is_copied ? patches_ + first * plan_.patch_stride
                    : data + layer_.input.at(image, rows.input(y, 0), columns.input(xs.begin, 0));
      const Index step = is_copied ? plan_.patch_stride : columns.stride * layer_.input.w_stride;
      for (Index i = 0; i < xs.size(); ++i) inputs_[first + i] = row + i * step;
    });
    const Index depth = rows.taps * columns.taps * layer_.bank.channels;
    for (Index index = blocks.begin; index < blocks.end; ++index) {
      const Block block(layer_.bank, kBlockColumns, index);
      const Index offset = plan_.patch_stride ? 0 : block.group * layer_.bank.channels;
      if (index == blocks.begin || block.first == 0) {
        if (plan_.patch_stride && depth) {
          write_patches(patches_, plan_.patch_stride, layer_, data, block.group, rows, columns,
                        pixels);
        }
        if (context_.buffers[kWeightZeroPoints]) sum_rows(pixels.size(), offset, depth);
      }
      const Index panel =
          plan_.panels.offset(layer_.bank, rows.first_tap, columns.first_tap, block);
      run_block(block, buffer<const Ints>(context_, kWeights) + panel, pixels.size(), offset,
                depth);
    }
  }

 private:
  void sum_rows(Index count, Index offset, Index depth) {
    for (Index i = 0; i < count; ++i) {
      Ints sums = {};
      for (Index k = 0; k < depth; k += kVectorBytes) {
        const Bytes values = load_first<Bytes>(inputs_[i] + offset + k, depth - k);
        sums = dot_add<kPlainestQuads>(sums, Ints(values), Ints(splat<Bytes>(1)));
      }
      std::uint32_t total = -depth * layer_.encoding.zero_point;
      for (int lane = 0; lane < kLanes; ++lane) total += sums[lane];
      row_sums_[i] = total;
    }
  }

  void run_block(const Block& block, const Ints* panel, Index count, Index offset, Index depth) {
    const Finisher finish(layer_.stage, context_, block.output_channel, block.columns);
    const auto* zero_points = buffer<const std::int32_t>(context_, kWeightZeroPoints);
    const Index vectors = block.width / kLanes;
    const bool has_quads = takes_quads(layer_.dot);
    const std::uint32_t zero_point = has_quads && depth ? layer_.encoding.zero_point : 0;
    Ints start[kBlockVectors], sums[kMostGroupRows * kBlockVectors];
    for (int v = 0; v < vectors; ++v)
      start[v] = Ints(Words(finish.bias()[v]) - zero_point * load<Words>(panel + v));
    const auto start_sums = [&](Range rows) {
      for (Index r = 0; r < rows.size(); ++r) {
        for (int v = 0; v < vectors; ++v) {
          Words sum = Words(start[v]);
          if (zero_points) {
            const Words zeros = load<Words>(zero_points + block.output_channel + v * kLanes);
            sum -= zeros * row_sums_[rows.begin + r];
          }
          sums[r * kBlockVectors + v] = Ints(sum);
        }
      }
    };

    const Index steps = round_up(ceil_div(depth, has_quads ? 4 : 2), granule(plan_.unit));
    if (plan_.unit != kVectorDots) {
      static_assert(kBlockVectors == kSumVectors);
      const Word* words = reinterpret_cast<const Word*>(panel + vectors);
      Upcoming upcoming = fetch_meanwhile(plan_.unit, words + steps * block.width, vectors, count);
      return for_each_group(plan_.unit, count, [&](Range rows) {
        start_sums(rows);
        finish.prefetch(pixels_ + rows.begin, rows.size());
        multiply_steps(plan_.unit, kByteSteps,
                       {inputs_[rows.begin], plan_.patch_stride, words, rows.size(), vectors, steps,
                        sums, true},
                       upcoming);
        finish(sums, pixels_ + rows.begin, rows.size());
      });
    }
    Int8Product product{inputs_, offset, panel + vectors, steps, vectors, start, 0};
    if (zero_points) product.start = sums, product.start_stride = kBlockVectors;
    product.prefetch_next_panel(count);
    for_each_even_tile<kTileRows>(count, [&](Range rows) {
      if (zero_points) start_sums(rows);
      finish.prefetch(pixels_ + rows.begin, rows.size());
      multiply_tile(layer_.dot, product, rows, sums);
      finish(sums, pixels_ + rows.begin, rows.size());
    });
  }

  const Int8ConvPlan& plan_;
  const Int8Layer& layer_;
  const Context& context_;
  Pixels pixels_;
  const Byte** inputs_;
  std::uint32_t* row_sums_;
  Byte* patches_;
};

void int8_conv(const Int8ConvPlan& plan, Context& context) {
  run_items<Int8ConvItem>(plan, context, Block::count(plan.layer.bank, kBlockColumns));
}
ACL_KERNEL(int8_conv);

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
  for (Index step = 1; step <= plan.panels.max_steps; ++step) {
    Ints* row = panel + step * vectors;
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
      store(row + first / kLanes, word);
    });
  }
  for (int v = 0; v < vectors; ++v) store(panel + v, totals[v]);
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
