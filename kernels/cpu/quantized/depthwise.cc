// 8-bit depthwise convolution with any window. Each int32 lane is one channel. The input rows that
// an output row meets are first interleaved into *bands* of four or two, so that one dot product
// covers that many taps of a column of the window.
//
// Padding holds the zero point like any other input, and the sums start from
// -zero_point * sum(w) to make up for it.
#include "kernels/cpu/quantized/epilogue.h"

namespace acl {
namespace {

constexpr int kStrip = 8, kChunk = 2 * kStrip;  // outputs summed together, and staged together

struct Int8DepthwisePlan {
  Int8Layer layer;
  PhaseGrid phases;
  Index rows_per_item;
  Index weight_flip;
};

// Where the staged inputs of a chunk are, in vectors.
struct Staging {
  Index output_step, tap_step, band_step;
};

template <Dot kDot>
__attribute__((noinline)) void sum_strip(const Ints* inputs, Staging staging, const Ints* weights,
                                         Index bands, Index taps, Ints start, Ints* out) {
  Ints sums[kStrip];
  ACL_UNROLL
  for (int i = 0; i < kStrip; ++i) sums[i] = start;
  for (Index band = 0; band < bands; ++band) {
    _Pragma("GCC unroll 1") for (Index tap = 0; tap < taps; ++tap, weights += kBlockVectors) {
      const Ints* input = inputs + band * staging.band_step + tap * staging.tap_step;
      ACL_UNROLL
      for (int i = 0; i < kStrip; ++i)
        sums[i] = dot_add<kDot>(sums[i], input[i * staging.output_step], *weights);
    }
  }
  ACL_UNROLL
  for (int i = 0; i < kStrip; ++i) out[i * kBlockVectors] = sums[i];
}

// Reads a block of channels from kRows rows of the window, as quads (kSize 4) or pairs (kSize 2).
template <int kSize, int kRows>
class Band {
 public:
  // `padding` is a vector of the stored zero point.
  ACL_INLINE Band(const Int8Layer& layer, const Context& context, const Phase& rows, Index image,
                  Index y, Index first_tap, Index channel, const Bytes* padding)
      : flip_(splat<Bytes>(layer.encoding.flip)),
        zero_(splat<Bytes>(layer.encoding.zero_point)),
        width_(layer.input.w),
        w_stride_(layer.input.w_stride) {
    const Image& in = layer.input;
    const Byte* data = buffer<const Byte>(context, kInput);
    const Byte* end = data + in.at(in.n - 1, in.h - 1, in.w - 1, in.c);
    ACL_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const Index input_y = rows.input(y, first_tap + i);
      lines_[i] = reinterpret_cast<const Byte*>(padding), masks_[i] = 0;
      if (first_tap + i >= rows.taps || input_y < 0 || input_y >= in.h) continue;
      lines_[i] = data + in.at(image, input_y, 0, channel), masks_[i] = -1;
      if (end - (lines_[i] + (in.w - 1) * in.w_stride) < kBlockColumns) lanes_ = in.c - channel;
    }
    const Index next_y = rows.input(y + 1, std::min(first_tap + kRows, rows.taps) - 1);
    upcoming_ = data + in.at(image, std::clamp<Index>(next_y, 0, in.h - 1), 0, channel);
  }

  ACL_INLINE void read(Index x, Ints* vectors) const {
    Bytes values[4] = {};
    const bool is_padding = __builtin_expect(std::uint64_t(x) >= std::uint64_t(width_), 0);
    const Index offset = x * w_stride_;
    ACL_UNROLL
    for (int i = 0; i < kRows; ++i) {
      values[i * 4 / kSize] =
          is_padding ? zero_ : load_first<Bytes>(lines_[i] + (offset & masks_[i]), lanes_) ^ flip_;
    }
    __builtin_prefetch(upcoming_ + offset);
    interleave(values, vectors);
  }

 private:
  Bytes flip_, zero_;
  const Byte *lines_[kRows], *upcoming_;
  Index masks_[kRows], width_, w_stride_, lanes_ = kBlockColumns;
};

// One block of channels of one phase.
template <Dot kDot>
class DepthwiseBlock {
 public:
  static constexpr int kBand = takes_quads(kDot) ? 4 : 2;

  static Index max_taps(const FilterBank& bank) { return ceil_div(bank.h, kBand) * bank.w; }
  static Index scratch_bytes(const FilterBank& bank) {
    return max_taps(bank) * (1 + kChunk) * kBlockVectors * kVectorBytes;
  }

  DepthwiseBlock(const Int8DepthwisePlan& plan, const Context& context, const Phase& rows,
                 const Phase& columns, Index channel, void* scratch)
      : layer_(plan.layer),
        context_(context),
        rows_(rows),
        columns_(columns),
        channel_(channel),
        channels_(std::min<Index>(kBlockColumns, layer_.input.c - channel)),
        bands_(ceil_div(rows.taps, kBand)),
        finish_(layer_.stage, context, channel, channels_),
        weights_(static_cast<Ints*>(scratch)),
        staged_(weights_ + max_taps(layer_.bank) * kBlockVectors),
        padding_(splat<Bytes>(layer_.encoding.zero_point ^ layer_.encoding.flip)) {
    for (Index v = 0; v * kLanes < channels_; ++v) pack_weights(v, plan.weight_flip);
  }

  void convolve_row(Index image, Index y) {
    if constexpr (kBand == 4) {
      if (slides() && layer_.stage.kind == kRounded) return slide<kRounded>(image, y);
      if (slides()) return slide<kFixedPoint>(image, y);
    }
    Byte* targets[kChunk];
    const Byte* addends[kChunk];
    const Pixels pixels{targets, addends};
    Ints sums[kChunk * kBlockVectors];
    for (Index x = 0; x < columns_.outputs; x += kChunk) {
      const Index count = std::min<Index>(kChunk, columns_.outputs - x);
      point_at(pixels, layer_, context_, image, rows_.output(y), columns_.output(x),
               columns_.output_step, count);
      finish_.prefetch(pixels, count);
      const Staging staging = stage(image, y, x, count);
      for (Index first = 0; first < count; first += kStrip) {
        for (Index v = 0; v * kLanes < channels_; ++v) {
          sum_strip<kDot>(staged_ + first * staging.output_step + v, staging, weights_ + v, bands_,
                          columns_.taps, start_[v], sums + first * kBlockVectors + v);
        }
      }
      finish_(sums, pixels, count);
    }
  }

 private:
  // As [band][tap column][vector], less the value in kWeightZeroPoints.
  void pack_weights(Index v, Index flip) {
    constexpr int kBits = 32 / kBand;
    const Index first = channel_ + v * kLanes, lanes = channels_ - v * kLanes;
    const Byte* stored = buffer<const Byte>(context_, kWeights) + first;
    const Ints origin = load<Ints>(buffer<const std::int32_t>(context_, kWeightZeroPoints) + first);
    Words total = {};
    for (Index tx = 0; tx < columns_.taps; ++tx) {
      for (Index ty = 0; ty < rows_.taps; ++ty) {
        const Byte* tap = stored + layer_.bank.at(0, rows_.tap(ty), columns_.tap(tx), 0, 0);
        const Words value = Words((load_as_ints(tap, lanes) ^ int(flip)) - origin);
        Ints& step = weights_[(ty / kBand * columns_.taps + tx) * kBlockVectors + v];
        if (ty % kBand == 0) step = Ints{};
        step |= Ints((value & ((1 << kBits) - 1)) << int(ty % kBand * kBits));
        total += value;
      }
    }
    start_[v] = Ints(Words(finish_.bias()[v]) - total * std::uint32_t(layer_.encoding.zero_point));
  }

  // Neighbouring windows share their columns, unless the gaps between those would cost more.
  Staging stage(Index image, Index y, Index x, Index count) {
    const auto span = [&](Index outputs) {
      return (outputs - 1) * columns_.stride + (columns_.taps - 1) * columns_.dilation + 1;
    };
    const Index room = kChunk * columns_.taps, band_step = room * kBlockVectors;
    const bool shares = columns_.stride <= room && span(kChunk) <= room;
    for (Index band = 0; band < bands_; ++band) {
      Ints* to = staged_ + band * band_step;
      if (shares) stage_band(to, image, y, band, columns_.input(x, 0), 1, span(count));
      for (Index tx = 0; !shares && tx < columns_.taps; ++tx, to += kChunk * kBlockVectors)
        stage_band(to, image, y, band, columns_.input(x, tx), columns_.stride, count);
    }
    if (!shares) return {kBlockVectors, kChunk * kBlockVectors, band_step};
    return {columns_.stride * kBlockVectors, columns_.dilation * kBlockVectors, band_step};
  }

  __attribute__((noinline)) void stage_band(Ints* to, Index image, Index y, Index band, Index x,
                                            Index step, Index count) {
    const Band<kBand, kBand> source(layer_, context_, rows_, image, y, band * kBand, channel_,
                                    &padding_);
    for (; count > 0; --count, x += step, to += kBlockVectors) source.read(x, to);
  }

  // A window of three columns of quads fits in registers, so nothing is staged.
  bool slides() const {
    return rows_.taps == 3 && columns_.taps == 3 && columns_.dilation == 1 &&
           columns_.stride <= 2 && layer_.stage.result_bytes() == 1 && !context_.buffers[kResidual];
  }

  template <StageKind kKind>
  __attribute__((noinline)) void slide(Index image, Index y) {
    const Band<4, 3> source(layer_, context_, rows_, image, y, 0, channel_, &padding_);
    const PixelFinisher<kKind, 0, kBlockVectors> finish(finish_);
    const Index stride = columns_.stride, step = columns_.output_step * layer_.output.w_stride;
    Byte* target = buffer<Byte>(context_, kInt8Output) +
                   layer_.output.at(image, rows_.output(y), columns_.output(0), channel_);
    const Ints* weights = weights_;
    Ints left[kBlockVectors], middle[kBlockVectors] = {}, right[kBlockVectors], sums[kBlockVectors];
    Index x = columns_.input(0, 0);
    source.read(x, left);
    if (stride == 1) source.read(++x, middle);
    for (Index count = columns_.outputs; count > 0; --count, target += step) {
      if (stride == 2) source.read(++x, middle);
      source.read(++x, right);
      ACL_UNROLL
      for (int v = 0; v < kBlockVectors; ++v) {
        sums[v] = dot_add<kDot>(start_[v], left[v], weights[v]);
        sums[v] = dot_add<kDot>(sums[v], middle[v], weights[kBlockVectors + v]);
        sums[v] = dot_add<kDot>(sums[v], right[v], weights[2 * kBlockVectors + v]);
        left[v] = stride == 1 ? middle[v] : right[v], middle[v] = right[v];
      }
      finish(sums, target, nullptr);
    }
  }

  const Int8Layer& layer_;
  const Context& context_;
  const Phase &rows_, &columns_;
  Index channel_, channels_, bands_;
  Finisher finish_;
  Ints *weights_, *staged_;
  Bytes padding_;
  Ints start_[kBlockVectors] = {};
};

// An item is some rows, counted through the batch, of one phase.
template <Dot kDot>
void run_items(const Int8DepthwisePlan& plan, Context& context) {
  const Phase* phases = buffer<const Phase>(context, kPhases);
  const Index phase_count = plan.phases.size(), images = plan.layer.output.n;
  const Index items = ceil_div(images * phases[0].outputs, plan.rows_per_item) * phase_count;
  const Index scratch_bytes = DepthwiseBlock<kDot>::scratch_bytes(plan.layer.bank);
  parallel_for(context, items, scratch_bytes, [&](Index item, void* scratch) {
    const Phase& rows = plan.phases.row_phase(context, item);
    const Phase& columns = plan.phases.column_phase(context, item);
    const Index begin = item / phase_count * plan.rows_per_item;
    const Index end = std::min(begin + plan.rows_per_item, images * rows.outputs);
    for (Index channel = 0; channel < plan.layer.input.c; channel += kBlockColumns) {
      DepthwiseBlock<kDot> block(plan, context, rows, columns, channel, scratch);
      for (Index row = begin; row < end; ++row)
        block.convolve_row(row / rows.outputs, row % rows.outputs);
    }
  });
}

void int8_depthwise(const Int8DepthwisePlan& plan, Context& context) {
  with_dot(plan.layer.dot, [&](auto dot) {
    if constexpr (decltype(dot)::value != kQuads) run_items<decltype(dot)::value>(plan, context);
  });
}
ACL_KERNEL(int8_depthwise);

}  // namespace
}  // namespace acl
