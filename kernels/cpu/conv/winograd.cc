// 3x3 convolution by Winograd's algorithm. An item transforms a few tiles of input into its own
// scratch, multiplies each position of the tiles by that position's panel, and transforms back, so
// nothing but the weights leaves the second-level cache. In a volume, the planes of the window are
// transformed one by one, and lie side by side as if they were more channels.
//
// The transforms mix a tile's pixels, which would leak rounding errors into a window of zeros, and
// an infinity into the windows beside its own. Such windows are summed again, tap by tap.
#include "kernels/cpu/conv/winograd.h"

#include <atomic>
#include <cmath>

#include "kernels/cpu/conv/panels.h"
#include "kernels/cpu/gemm/gemm.h"

namespace acl {
namespace {

// The 36 vectors of F(4)'s input do not fit NEON's registers, and two halves take fewer
// instructions than the spills. The other transforms spill less than halving them would cost.
#if defined(ACL_ISA_neon)
constexpr int kInputRowsOfFour = 3;
#else
constexpr int kInputRowsOfFour = 6;
#endif

struct WinogradPlan {
  Layer layer;
  Index top, left;  // padding
  Index tile_size, fetches_weights, block_columns;
  Index tile_pieces, max_tiles, block_pieces;
};

template <int kOutputs>
class WinogradItem {
  static constexpr int kSide = kOutputs + 2, kPositions = kSide * kSide;
  static constexpr unsigned kAllWindows = (1u << kOutputs * kOutputs) - 1;
  using Transforms = Winograd<kOutputs>;
  using Pixels = const float* [kSide][kSide];

 public:
  // Strides get one spare cache line, or the positions of a tile would all share a cache set.
  WinogradItem(const WinogradPlan& plan, const Context& context, Arena& arena)
      : plan_(plan),
        layer_(plan.layer),
        context_(context),
        planes_(layer_.planes.phase.taps),
        depth_(planes_ * layer_.input.c),
        input_row_(round_up(depth_ - layer_.input.c + round_up(layer_.input.c, kLanes), 16)),
        input_plane_((plan.max_tiles * input_row_) | 16),
        sum_plane_((plan.max_tiles * round_up(plan.block_columns, 16)) | 16),
        input_rows_(arena.take<const float*>(plan.max_tiles)),
        sum_rows_(arena.take<float*>(plan.max_tiles)),
        blank_windows_(arena.take<unsigned>(plan.max_tiles)),
        zeros_(arena.take<float>(input_row_)),
        inputs_(arena.take<float>(kPositions * input_plane_)),
        sums_(arena.take<float>(kPositions * sum_plane_)) {}

  void transform_input(Range tiles) {
    ACL_ASSERT(tiles.size() <= plan_.max_tiles && layer_.input.c_stride == 1);
    ACL_ASSERT(layer_.bank.h == 3 * planes_ && layer_.bank.w == 3 && layer_.bank.groups == 1);
    std::fill_n(zeros_, input_row_, 0.f);
    for (Index i = 0; i < tiles.size(); ++i) {
      input_rows_[i] = inputs_ + i * input_row_;
      sum_rows_[i] = sums_ + i * plan_.block_columns;
      blank_windows_[i] = kAllWindows;
      const Corner corner = corner_of(tiles.begin + i);
      for (Index tz = 0; tz < planes_; ++tz) {
        Pixels pixels;
        find_pixels(corner, tz, pixels);
        transform_tile(pixels, inputs_ + i * input_row_ + tz * layer_.input.c);
        if (blank_windows_[i]) blank_windows_[i] &= find_blank_windows(pixels);
      }
    }
  }

  void run_block(Range tiles, const Block& block, Lookahead& lookahead) {
    const float* panel = panel_of(block);
    const Index size = depth_ * block.width;
    Product product = {};
    product.inputs = input_rows_, product.panels = &panel;
    product.segments = 1, product.depth = depth_;
    product.rows = tiles.size(), product.columns = block.width;
    product.start = kZeroRow, product.targets = sum_rows_;
    for (Index position = 0; position < kPositions; ++position, panel += size) {
      product.input_offset = position * input_plane_, product.target_offset = position * sum_plane_;
      if (plan_.fetches_weights)
        lookahead.weights = FetchRange::of(panel + size, size * sizeof(float));
      multiply(product, lookahead);
    }
    for (Index i = 0; i < tiles.size(); ++i) {
      const Corner corner = corner_of(tiles.begin + i);
      store_tile(corner, sum_rows_[i], block);
      if (!has_finite_inputs(sum_rows_[i])) {
        store_directly(corner, block, kAllWindows, depth_);
      } else if (blank_windows_[i]) {
        store_directly(corner, block, blank_windows_[i], 0);
      }
    }
  }

 private:
  Corner corner_of(Index tile) const { return TileGrid<kOutputs>(layer_.output).corner(tile); }

  const float* panel_of(const Block& block) const {
    return buffer<const float>(context_, kWeights) + block.padded_channel * kPositions * depth_;
  }

  ACL_INLINE void find_pixels(Corner corner, Index tz, Pixels& pixels) const {
    const Image& input = layer_.input;
    const Index plane = layer_.planes.input(corner.image, tz);
    for (Index i = 0, y = corner.y - plan_.top; i < kSide; ++i, ++y) {
      for (Index j = 0, x = corner.x - plan_.left; j < kSide; ++j, ++x) {
        const bool inside = plane >= 0 && y >= 0 && y < input.h && x >= 0 && x < input.w;
        pixels[i][j] =
            inside ? buffer<const float>(context_, kInput) + input.at(plane, y, x) : zeros_;
      }
    }
  }

  ACL_INLINE bool is_blank(const float* pixel) const {
    for (Index c = 0; c < layer_.input.c; c += kLanes) {
      const Floats values = load_first<Floats>(pixel + c, layer_.input.c - c);
      if (greater_lanes(values, Floats{}) | greater_lanes(Floats{}, values)) return false;
    }
    return true;  // or it has a NaN, which has_finite_inputs finds
  }

  // A bit for each of the tile's outputs whose window holds only zeros.
  ACL_INLINE unsigned find_blank_windows(const Pixels& pixels) const {
    constexpr int kMiddle = kSide / 2;  // every window has one of the four pixels around it
    if (!is_blank(pixels[kMiddle - 1][kMiddle - 1]) && !is_blank(pixels[kMiddle - 1][kMiddle]) &&
        !is_blank(pixels[kMiddle][kMiddle - 1]) && !is_blank(pixels[kMiddle][kMiddle])) {
      return 0;
    }
    unsigned filled[kSide] = {}, windows = 0;  // a bit for each pixel of a row
    for (int i = 0; i < kPositions; ++i)
      filled[i / kSide] |= unsigned(!is_blank(pixels[i / kSide][i % kSide])) << i % kSide;
    for (int y = 0; y < kOutputs; ++y) {
      const unsigned columns = filled[y] | filled[y + 1] | filled[y + 2];
      windows |= (~(columns | columns >> 1 | columns >> 2) & ((1u << kOutputs) - 1))
                 << y * kOutputs;
    }
    return windows;
  }

  // Every pixel takes part in one of the four corners of the transformed tile, for any filter.
  bool has_finite_inputs(const float* sums) const {
    const auto at = [&](Index position) { return sums[position * sum_plane_]; };
    return std::isfinite(at(0) + at(kSide - 1) + at(kPositions - kSide) + at(kPositions - 1));
  }

  ACL_INLINE void transform_tile(const Pixels& pixels, float* target) const {
    const Index plane = input_plane_;
    for_each_vector(layer_.input.c, [&](Index c, Index lanes) ACL_LAMBDA {
      float* next = target + c;
      transform_square<kSide, kSide, Transforms::input, kOutputs == 4 ? kInputRowsOfFour : kSide>(
          [&](int y, int x) ACL_LAMBDA { return load_first<Floats>(pixels[y][x] + c, lanes); },
          [&](int, int, Floats value) ACL_LAMBDA { store(next, value), next += plane; });
    });
  }

  void store_tile(Corner corner, const float* sums, const Block& block) const {
    const Image output = layer_.output, shape = layer_.residual;
    const Index height = std::min<Index>(kOutputs, output.h - corner.y);
    const Index width = std::min<Index>(kOutputs, output.w - corner.x), plane = sum_plane_;
    float* target =
        buffer<float>(context_, kOutput) + output.at(corner.image, corner.y, corner.x, block.first);
    const float *biases = buffer<const float>(context_, kBias),
                *residual = buffer<const float>(context_, kResidual);
    if (residual) residual += shape.at(corner.image, corner.y, corner.x, block.first);
    const Clamp clamp(layer_.activation);
    const FilterScales scales = filter_scales(context_, block.first);
    for_each_vector(block.columns, [&](Index c, Index lanes) ACL_LAMBDA {
      const Floats bias = biases ? load_first<Floats>(biases + block.first + c, lanes) : Floats{};
      const auto scale = scales.load(c, lanes);
      transform_square<kSide, kOutputs, Transforms::output>(
          [&](int y, int x) ACL_LAMBDA { return load<Floats>(sums + (y * kSide + x) * plane + c); },
          [&](int y, int x, Floats value) ACL_LAMBDA {
            if (y >= height || x >= width) return;
            value = scale(value + bias);
            if (residual)
              value +=
                  load_first<Floats>(residual + y * shape.h_stride + x * shape.w_stride + c, lanes);
            store_first(target + y * output.h_stride + x * output.w_stride + c, clamp(value),
                        lanes);
          });
    });
    for (Index i = 0; layer_.activation.needs_pass() && i < height * width; ++i) {
      layer_.activation.apply(target + i / width * output.h_stride + i % width * output.w_stride,
                              block.columns);
    }
  }

  // Stores the outputs that have a bit in `windows` as plain sums over so much of the depth.
  __attribute__((noinline)) void store_directly(Corner corner, const Block& block, unsigned windows,
                                                Index depth) const {
    Pixels pixels;
    const float *biases = buffer<const float>(context_, kBias),
                *residual = buffer<const float>(context_, kResidual);
    const Index plane = depth_ * block.width;
    for (Index c = 0; c < block.columns; c += kLanes) {
      const Index filter = block.first + c, lanes = std::min<Index>(kLanes, block.columns - c);
      Floats sums[kOutputs * kOutputs] = {};
      for (Index k = 0; k < depth; ++k) {
        const Index channel = k % layer_.input.c;
        if (channel == 0) find_pixels(corner, k / layer_.input.c, pixels);
        const float* row = panel_of(block) + k * block.width + c;
        transform_square<kSide, 3, Transforms::taps>(
            [&](int y, int x) ACL_LAMBDA { return load<Floats>(row + (y * kSide + x) * plane); },
            [&](int y, int x, Floats tap) ACL_LAMBDA {
              _Pragma("GCC unroll 1") for (int i = 0; i < kOutputs * kOutputs; ++i) sums[i] =
                  scaled_add(pixels[i / kOutputs + y][i % kOutputs + x][channel], tap, sums[i]);
            });
      }
      for (unsigned left = windows; left; left &= left - 1) {
        const int i = __builtin_ctz(left);
        const Index y = corner.y + i / kOutputs, x = corner.x + i % kOutputs;
        if (y >= layer_.output.h || x >= layer_.output.w) continue;
        Floats value = sums[i];
        if (biases) value += load_first<Floats>(biases + filter, lanes);
        value = filter_scales(context_, filter).load(0, lanes)(value);
        if (residual)
          value +=
              load_first<Floats>(residual + layer_.residual.at(corner.image, y, x, filter), lanes);
        float* target =
            buffer<float>(context_, kOutput) + layer_.output.at(corner.image, y, x, filter);
        store_first(target, Clamp(layer_.activation)(value), lanes);
        layer_.activation.apply(target, lanes);
      }
    }
  }

  const WinogradPlan& plan_;
  const Layer& layer_;
  const Context& context_;
  Index planes_, depth_, input_row_, input_plane_, sum_plane_;
  const float** input_rows_;
  float** sum_rows_;
  unsigned* blank_windows_;
  float *zeros_, *inputs_, *sums_;
};

// Which call's, and which piece's, transformed input the thread's scratch holds.
struct Held {
  Index call, piece;
};
thread_local Held held;
std::atomic<Index> calls;

template <int kOutputs>
void run_winograd(const WinogradPlan& plan, Context& context) {
  const Index total = TileGrid<kOutputs>(plan.layer.output).size();
  const Index blocks = Block::count(plan.layer.bank, plan.block_columns), call = ++calls;
  Arena sizing(nullptr);
  const WinogradItem<kOutputs> measured(plan, context, sizing);
  parallel_for(
      context, plan.tile_pieces * plan.block_pieces, sizing.used(), [&](Index item, void* scratch) {
        Arena arena(scratch);
        WinogradItem<kOutputs> work(plan, context, arena);
        const Index piece = item / plan.block_pieces;
        const Range tiles = piece_of(total, plan.tile_pieces, piece);
        if (held.call != call || held.piece != piece) work.transform_input(tiles);
        held = {call, piece};
        const Range mine = piece_of(blocks, plan.block_pieces, item % plan.block_pieces);
        Lookahead lookahead =
            look_past(plan.layer.streams, context, item, plan.tile_pieces * plan.block_pieces);
        for (Index index = mine.begin; index < mine.end; ++index) {
          work.run_block(tiles, Block(plan.layer.bank, plan.block_columns, index), lookahead);
        }
      });
}

// The weights are those of pack_winograd; there are no phases.
void winograd(const WinogradPlan& plan, Context& context) {
  (plan.tile_size == 4 ? run_winograd<4> : run_winograd<2>)(plan, context);
}
ACL_KERNEL(winograd);

struct PackWinogradPlan {
  FilterBank bank;
  Index block_columns, tile_size;
};

// Each block's panel holds [position][plane of the window][channel][filter].
template <int kOutputs>
void transform_weights(const PackWinogradPlan& plan, Context& context) {
  constexpr Index kSide = kOutputs + 2, kChannels = 16;  // as many as one transposition takes
  const FilterBank& bank = plan.bank;
  const Index per_plane = ceil_div(bank.channels, kChannels), pieces = bank.h / 3 * per_plane,
              depth = bank.h / 3 * bank.channels, tap_size = kChannels * plan.block_columns;
  const auto transform_piece = [&](Index item, void* scratch) {
    const Block block(bank, plan.block_columns, item / pieces);
    const Index tz = item % pieces / per_plane, first = item % per_plane * kChannels;
    const Range channels{first, std::min(first + kChannels, bank.channels)};
    float* taps = static_cast<float*>(scratch);
    for (Index tap = 0; tap < 9; ++tap) {
      pack_rows(taps + tap * tap_size, buffer<const float>(context, 0), bank, block,
                3 * tz + tap / 3, tap % 3, channels);
    }
    // Through scratch, because that many streams of stores to memory would evict one another.
    float* transformed = taps + 9 * tap_size;
    const Index count = channels.size() * block.width;
    for (Index i = 0; i < count; i += kLanes) {
      transform_square<3, kSide, Winograd<kOutputs>::weights>(
          [&](int y, int x) ACL_LAMBDA { return load<Floats>(taps + (y * 3 + x) * tap_size + i); },
          [&](int y, int x, Floats value)
              ACL_LAMBDA { store(transformed + (y * kSide + x) * (tap_size + 16) + i, value); });
    }
    float* panel = buffer<float>(context, 1) + block.padded_channel * kSide * kSide * depth;
    for (Index position = 0; position < kSide * kSide; ++position) {
      std::copy_n(transformed + position * (tap_size + 16), count,
                  panel + (position * depth + tz * bank.channels + first) * block.width);
    }
  };
  parallel_for(context, Block::count(bank, plan.block_columns) * pieces,
               (9 + kSide * kSide) * (tap_size + 16) * sizeof(float), transform_piece);
}

// Buffers: weights; panels.
void pack_winograd(const PackWinogradPlan& plan, Context& context) {
  (plan.tile_size == 4 ? transform_weights<4> : transform_weights<2>)(plan, context);
}
ACL_KERNEL(pack_winograd);

}  // namespace
}  // namespace acl
