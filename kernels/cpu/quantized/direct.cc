// Dense and grouped 8-bit convolution as a matrix product. An item is some output pixels of one
// phase and some blocks of filters.
//
// Pairs have their zero points taken off as they are widened. Quads have no room for that, so
//   sum((x - zx) * (w - zw)) = sum(x * w) - zx * sum(w) - zw * sum(x - zx)
// and the last two terms go into the values that the sums start from.
#include "kernels/cpu/conv/staging.h"
#include "kernels/cpu/quantized/gemm.h"
#include "kernels/cpu/quantized/panels.h"
#include "kernels/cpu/quantized/patches.h"

namespace acl {
namespace {

struct Int8ConvPlan {
  Int8Layer layer;
  PhaseGrid phases;
  PanelLayout panels;
  Staging staging;     // vector dot products use only its pieces
  Index patch_stride;  // in bytes; zero if the input's pixels are the rows as they stand
};

// A Finisher that also knows what its sums start from.
class StartingFinisher : public Finisher {
 public:
  StartingFinisher(const Int8Layer& layer, const Context& context, const Block& block, Factor panel,
                   Index depth)
      : Finisher(layer.stage, context, block.output_channel, block.columns),
        zero_points_(buffer<const Word>(context, kWeightZeroPoints)) {
    const std::uint32_t zero_point =
        takes_quads(layer.dot) && depth ? layer.encoding.zero_point : 0;
    for (int v = 0; v < vectors(); ++v)
      start_[v] = Ints(Words(bias()[v]) - zero_point * load<Words>(panel.vector_at(0, v * kLanes)));
    if (zero_points_) zero_points_ += block.output_channel;
  }

  // One row for all, or if the weights have zero points, a row for each in `room`.
  const Ints* start(const Word* row_sums, Index rows, Ints* room) const {
    if (!zero_points_) return start_;
    for (Index r = 0; r < rows; ++r) {
      for (int v = 0; v < vectors(); ++v)
        room[r * kBlockVectors + v] =
            Ints(Words(start_[v]) - load<Words>(zero_points_ + v * kLanes) * row_sums[r]);
    }
    return room;
  }

  Index start_stride() const { return zero_points_ ? kBlockVectors : 0; }

 private:
  Ints start_[kBlockVectors];
  const Word* zero_points_;
};

// Of a row's values less their zero point.
Word sum_of(const Byte* row, Index depth, const Encoding& encoding) {
  Ints sums = {};
  for (Index k = 0; k < depth; k += kVectorBytes) {
    const Bytes values = load_first<Bytes>(row + k, depth - k);
    sums = dot_add<kPlainestQuads>(sums, Ints(values), Ints(splat<Bytes>(1)));
  }
  Word total = -depth * encoding.zero_point;
  for (int lane = 0; lane < kLanes; ++lane) total += sums[lane];
  return total;
}

Factor panel_of(const Int8ConvPlan& plan, const Context& context, const Phase& rows,
                const Phase& columns, const Block& block) {
  const Index offset =
      plan.panels.offset(plan.layer.bank, rows.first_tap, columns.first_tap, block);
  return plan.panels.rows_of(buffer<Ints>(context, kWeights) + offset, block);
}

// On vector dot products.
class Int8ConvItem {
 public:
  Int8ConvItem(const Int8ConvPlan& plan, const Context& context, Arena& arena)
      : plan_(plan),
        layer_(plan.layer),
        context_(context),
        pixels_{arena.take<Byte*>(plan.staging.max_rows),
                arena.take<const Byte*>(plan.staging.max_rows)},
        inputs_(arena.take<const Byte*>(plan.staging.max_rows)),
        row_sums_(arena.take<std::uint32_t>(plan.staging.max_rows)),
        patches_(arena.take<Byte>(plan.staging.max_rows * plan.patch_stride)) {}

  void run(const Share& share) {
    const Phase &rows = share.rows, &columns = share.columns;
    const Range pixels = share.pixels, blocks = share.blocks;
    const Byte* data = buffer<const Byte>(context_, kInput);
    for_each_row(rows, columns, pixels, [&](Index image, Index y, Range xs, Index first) {
      point_at(pixels_ + first, layer_, context_, image, rows.output(y), columns.output(xs.begin),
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
        for (Index i = 0; context_.buffers[kWeightZeroPoints] && i < pixels.size(); ++i)
          row_sums_[i] = sum_of(inputs_[i] + offset, depth, layer_.encoding);
      }
      run_block(block, panel_of(plan_, context_, rows, columns, block), pixels.size(), offset,
                depth);
    }
  }

 private:
  void run_block(const Block& block, Factor panel, Index count, Index offset, Index depth) {
    const StartingFinisher finish(layer_, context_, block, panel, depth);
    const Index vectors = finish.vectors(),
                steps = ceil_div(depth, takes_quads(layer_.dot) ? 4 : 2);
    Ints sums[kTileRows * kBlockVectors];
    Int8Product product{inputs_,
                        offset,
                        reinterpret_cast<const Ints*>(panel.at(1, 0).words),
                        steps,
                        vectors,
                        nullptr,
                        finish.start_stride()};
    product.prefetch_next_panel(count);
    for_each_even_tile<kTileRows>(count, [&](Range rows) {
      product.start = finish.start(row_sums_ + rows.begin, rows.size(), sums);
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

// On a matrix unit. Taps share copies only if their channels are whole granules. With zero points
// in the weights, all rows are staged, and share nothing.
class ByteStager {
 public:
  using Finisher = StartingFinisher;
  static constexpr StepKind kKind = kByteSteps;
  static_assert(kBlockVectors == kSumVectors);

  ByteStager(const Int8ConvPlan& plan, const Context& context, Arena& arena)
      : plan_(plan),
        layer_(plan.layer),
        context_(context),
        runs_(arena.take<Run>(layer_.bank.h * layer_.bank.w)),
        row_sums_(arena.take<Word>(plan.staging.max_rows)),
        patches_(arena.take<Byte>(plan.staging.max_rows * plan.patch_stride)) {}

  Tensors tensors() const {
    const OutputStage& stage = layer_.stage;
    return {Planes::flat(),
            1,
            stage.residual_bytes(),
            stage.result_bytes(),
            kInt8Output,
            layer_.encoding.flip == 0 && !context_.buffers[kWeightZeroPoints]};
  }

  void stage(const Raster& raster, Range places, Index group) const {
    const Index depth = depth_of(raster), stride = plan_.patch_stride;
    if (depth) {
      write_patches(patches_, stride, layer_, buffer<const Byte>(context_, kInput), group,
                    raster.copied_rows, raster.copied_columns, places);
    }
    for (Index i = 0; context_.buffers[kWeightZeroPoints] && i < places.size(); ++i)
      row_sums_[i] = sum_of(patches_ + i * stride, depth, layer_.encoding);
  }

  StepProduct product(const Raster& raster) const {
    RunList list = {runs_};
    if (raster.reach() == 0) {
      list.add(
          {0, 0, round_up(ceil_div(depth_of(raster), kWordBytes), granule(plan_.staging.unit))});
    } else {
      const Index steps = layer_.bank.channels / kWordBytes,
                  stride = plan_.patch_stride / kWordBytes;
      raster.for_each_tap(Planes::flat(), 1, [&](Index row, Index column, Index copy, Index shift) {
        list.add(
            {shift * stride + copy * steps, (row * raster.columns.taps + column) * steps, steps});
      });
    }
    return {patches_, plan_.patch_stride, {}, 0, 0, runs_, list.count};
  }

  Factor panel(const Raster& raster, const Block& block) const {
    return panel_of(plan_, context_, raster.rows, raster.columns, block).at(1, 0);
  }

  Finisher finisher(const Raster& raster, const Block& block) const {
    return {layer_, context_, block, panel_of(plan_, context_, raster.rows, raster.columns, block),
            depth_of(raster)};
  }

  void start_sums(StepProduct& product, const Finisher& finisher, Range rows, Ints* room) const {
    product.start = finisher.start(row_sums_ + rows.begin, rows.size(), room);
    product.start_stride = finisher.start_stride() * kVectorBytes;
  }

 private:
  Index depth_of(const Raster& raster) const {
    return raster.rows.taps * raster.columns.taps * layer_.bank.channels;
  }

  const Int8ConvPlan& plan_;
  const Int8Layer& layer_;
  const Context& context_;
  Run* runs_;
  Word* row_sums_;
  Byte* patches_;
};

void int8_conv(const Int8ConvPlan& plan, Context& context) {
  if (plan.staging.unit != kVectorDots) return run_staged<ByteStager>(plan, context);
  run_items<Int8ConvItem>(plan, plan.staging, context,
                          Block::count(plan.layer.bank, kBlockColumns));
}
ACL_KERNEL(int8_conv);

}  // namespace
}  // namespace acl
