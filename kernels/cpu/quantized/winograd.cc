// Exact 8-bit 3x3 convolution by Winograd's algorithm. Inputs and weights are transformed into
// int16, with the weights scaled so that nothing is a fraction. The sums then wrap in int32 to a
// known multiple of the true ones, which is divided out. backends/cpu/quantized/weights.py
// transforms the weights, and proves from them that the true sums are small enough to survive this.
#include "kernels/cpu/conv/winograd.h"

#include "kernels/cpu/quantized/gemm.h"

namespace acl {
namespace {

template <int kOutputs>
struct ExactWinograd;

template <>
struct ExactWinograd<2> : TwoOutputs<Shorts, Words> {
  ACL_INLINE static Ints unscaled(Words y) { return Ints(y) >> 2; }
};

// At 0, 1, -1, 2, -2 and infinity. Inputs grow at most a hundredfold, and 25500 fits int16.
template <>
struct ExactWinograd<4> {
  ACL_INLINE static void input(const Shorts* d, Shorts* v) {
    const Shorts even_1 = d[4] - 4 * d[2], odd_1 = d[3] - 4 * d[1];
    const Shorts even_2 = d[4] - d[2], odd = d[3] - d[1], odd_2 = odd + odd;
    v[0] = 4 * (d[0] - d[2]) + even_2, v[5] = d[5] - d[3] - (odd_2 + odd_2);
    v[1] = even_1 + odd_1, v[2] = even_1 - odd_1, v[3] = even_2 + odd_2, v[4] = even_2 - odd_2;
  }

  ACL_INLINE static void output(const Words* m, Words* y) {
    const Words even_1 = m[1] + m[2], odd_1 = m[1] - m[2], even_2 = m[3] + m[4],
                odd_2 = m[3] - m[4];
    y[0] = m[0] + even_1 + even_2, y[1] = odd_1 + 2 * odd_2;
    y[2] = even_1 + 4 * even_2, y[3] = odd_1 + 8 * odd_2 + 4 * m[5];
  }

  // The factor is 576 = 9 * 64, and nine has an inverse modulo 2^32.
  ACL_INLINE static Ints unscaled(Words y) { return Ints(y * 0x38E38E39u) >> 6; }
};

struct Int8WinogradPlan {
  Int8Layer layer;
  Index top, left, tile_size;
  Index tile_pieces, max_tiles, block_pieces;
};

// Some tiles and some blocks. A block's weights are [position][pair of channels][filter].
template <int kOutputs>
class Int8WinogradItem {
 public:
  static constexpr int kInputs = kOutputs + 2, kPositions = kInputs * kInputs;
  static constexpr int kShorts = kLanesOf<Shorts>;
  using Transform = ExactWinograd<kOutputs>;

  // The odd strides keep a tile's positions out of each other's cache sets.
  Int8WinogradItem(const Int8WinogradPlan& plan, const Context& context, Arena& arena)
      : plan_(plan),
        layer_(plan.layer),
        context_(context),
        row_vectors_(ceil_div(layer_.input.c, kShorts)),
        input_stride_(plan.max_tiles * row_vectors_ | kLineVectors),
        sum_stride_(plan.max_tiles * kBlockVectors + kLineVectors),
        corners_(arena.take<Corner>(plan.max_tiles)),
        rows_(arena.take<const Byte*>(plan.max_tiles)),
        inputs_(arena.take<Shorts>(kPositions * input_stride_)),
        sums_(arena.take<Ints>(kPositions * sum_stride_)) {}

  void run(Range tiles, Range blocks) {
    const TileGrid<kOutputs> grid(layer_.output);
    for (Index t = 0; t < tiles.size(); ++t) {
      corners_[t] = grid.corner(tiles.begin + t);
      rows_[t] = reinterpret_cast<const Byte*>(inputs_ + t * row_vectors_);
      transform_input(corners_[t], inputs_ + t * row_vectors_);
    }
    for (Index index = blocks.begin; index < blocks.end; ++index) {
      const Block block(layer_.bank, kBlockColumns, index);
      multiply(block, tiles.size());
      const Finisher finish(layer_.stage, context_, block.output_channel, block.columns);
      for (Index t = 0; t < tiles.size(); ++t) transform_output(t, block.width / kLanes, finish);
    }
  }

 private:
  static constexpr int kLineVectors = 64 / kVectorBytes;

  void transform_input(Corner corner, Shorts* row) const {
    const Image in = layer_.input;
    const Encoding encoding = layer_.encoding;
    const Index top = corner.y - plan_.top, left = corner.x - plan_.left, stride = input_stride_;
    const Byte* data = buffer<const Byte>(context_, kInput);
    const Index origin = in.at(corner.image, top, left);
    const auto transform = [&](Index c, Index lanes, bool is_edge) ACL_LAMBDA {
      transform_square<kInputs, kInputs, Transform::input>(
          [&](int y, int x) ACL_LAMBDA {
            const bool is_padding = std::uint64_t(top + y) >= std::uint64_t(in.h) ||
                                    std::uint64_t(left + x) >= std::uint64_t(in.w);
            if (is_edge && is_padding) return Shorts{};
            const Byte* pixel = data + (origin + y * in.h_stride + x * in.w_stride);
            return encoding.centred(load_first<Vector<Byte, kShorts>>(pixel + c, lanes));
          },
          [&](int y, int x, Shorts value)
              ACL_LAMBDA { row[(y * kInputs + x) * stride + c / kShorts] = value; });
    };
    Index c = 0;
    if (top >= 0 && left >= 0 && top + kInputs <= in.h && left + kInputs <= in.w) {
      for (; c + kShorts <= in.c; c += kShorts) transform(c, kShorts, false);
    }
    for (; c + kShorts <= in.c; c += kShorts) transform(c, kShorts, true);
    if (c < in.c) transform(c, (in.c - c) % kShorts, true);
  }

  void multiply(const Block& block, Index tiles) {
    const Ints zeros[kBlockVectors] = {};
    const Index steps = ceil_div(layer_.input.c, 2), vectors = block.width / kLanes;
    const Ints* panel = buffer<const Ints>(context_, kWeights);
    panel += block.padded_channel / kLanes * kPositions * steps;
    for (Index position = 0; position < kPositions; ++position, panel += steps * vectors) {
      Int8Product product{
          rows_, position * input_stride_ * kVectorBytes, panel, steps, vectors, zeros, 0};
      product.prefetch_next_panel(tiles);
      for_each_even_tile<kTileRows>(tiles, [&](Range rows) {
        multiply_tile(layer_.dot, product, rows,
                      sums_ + position * sum_stride_ + rows.begin * kBlockVectors);
      });
    }
  }

  void transform_output(Index tile, Index vectors, const Finisher& finish) const {
    const Corner corner = corners_[tile];
    const Index height = std::min<Index>(kOutputs, layer_.output.h - corner.y);
    const Index width = std::min<Index>(kOutputs, layer_.output.w - corner.x);
    Byte* targets[kOutputs * kOutputs];
    const Byte* addends[kOutputs * kOutputs];
    const Pixels pixels{targets, addends};
    for (Index y = 0; y < height; ++y) {
      point_at(pixels + y * width, layer_, context_, corner.image, corner.y + y, corner.x, 1,
               width);
    }
    finish.prefetch(pixels, height * width);

    // Rows are `width` apart and written in order, so that each overwrites the last one's excess.
    Ints results[kOutputs * kOutputs * kBlockVectors];
    const Index stride = sum_stride_;
    for (Index v = 0; v < vectors; ++v) {
      const Ints* sums = sums_ + tile * kBlockVectors + v;
      const Words bias = Words(finish.bias()[v]);
      transform_square<kInputs, kOutputs, Transform::output>(
          [&](int y, int x) ACL_LAMBDA { return Words(sums[(y * kInputs + x) * stride]); },
          [&](int y, int x, Words value) ACL_LAMBDA {
            results[(y * width + x) * kBlockVectors + v] =
                Ints(Words(Transform::unscaled(value)) + bias);
          });
    }
    finish(results, pixels, height * width);
  }

  const Int8WinogradPlan& plan_;
  const Int8Layer& layer_;
  const Context& context_;
  Index row_vectors_, input_stride_, sum_stride_;
  Corner* corners_;
  const Byte** rows_;
  Shorts* inputs_;
  Ints* sums_;
};

template <int kOutputs>
void run_items(const Int8WinogradPlan& plan, Context& context) {
  const Index tiles = TileGrid<kOutputs>(plan.layer.output).size();
  const Index blocks = Block::count(plan.layer.bank, kBlockColumns);
  Arena sizing(nullptr);
  const Int8WinogradItem<kOutputs> measured(plan, context, sizing);
  const Index items = plan.tile_pieces * plan.block_pieces;
  parallel_for(context, items, sizing.used(), [&](Index item, void* scratch) {
    Arena arena(scratch);
    Int8WinogradItem<kOutputs>(plan, context, arena)
        .run(piece_of(tiles, plan.tile_pieces, item / plan.block_pieces),
             piece_of(blocks, plan.block_pieces, item % plan.block_pieces));
  });
}

void int8_winograd(const Int8WinogradPlan& plan, Context& context) {
  (plan.tile_size == 2 ? run_items<2> : run_items<4>)(plan, context);
}
ACL_KERNEL(int8_winograd);

}  // namespace
}  // namespace acl
