// 8-bit depthwise convolution with any window. Each int32 lane is one channel. The input rows that
// an output row meets are first interleaved into *bands* of four or two, so that one dot product
// covers that many taps of a column of the window.
//
// Padding holds the zero point like any other input, and the sums start from
// -zero_point * sum(w) to make up for it.
#include "kernels/cpu/int8_stage.h"

namespace acl {
namespace {

constexpr int kStrip = 8, kChunk = 2 * kStrip;  // outputs summed together, and staged together

struct Int8DepthwisePlan {
  Int8Layer layer;
  Index row_phases, column_phases, rows_per_item;
  Index weight_flip;
};

// Where the staged inputs of a chunk are, in vectors.
struct Staging {
  Index output_step, tap_step, band_step;
};

template <Dot kDot>
__attribute__((noinline)) void sum_strip(const Ints* inputs, Staging staging, const Ints* weights, Index bands, Index taps,
               Ints start, Ints* out) {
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

// One block of channels of one phase.
template <Dot kDot>
class DepthwiseBlock {
 public:
  static constexpr int kBand = takes_quads(kDot) ? 4 : 2;

  static Index max_taps(const Filter& filter) { return ceil_div(filter.h, kBand) * filter.w; }
  static Index scratch_bytes(const Filter& filter) {
    return max_taps(filter) * (1 + kChunk) * kBlockVectors * kVectorBytes;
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
        staged_(weights_ + max_taps(layer_.filter) * kBlockVectors) {
    for (Index v = 0; v * kLanes < channels_; ++v) pack_weights(v, plan.weight_flip);
  }

  void convolve_row(Index image, Index y) {
    Byte* targets[kChunk];
    const Byte* addends[kChunk];
    const Pixels pixels{targets, addends};
    Ints sums[kChunk * kBlockVectors];
    for (Index x = 0; x < columns_.outputs; x += kChunk) {
      const Index count = std::min<Index>(kChunk, columns_.outputs - x);
      pixels.point(layer_, context_, image, rows_.output(y), columns_.output(x),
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
        const Byte* tap = stored + layer_.filter.at(0, rows_.tap(ty), columns_.tap(tx), 0, 0);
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

  __attribute__((noinline)) void stage_band(Ints* to, Index image, Index y, Index band, Index x, Index step, Index count) {
    const Image& in = layer_.input;
    const Byte* data = buffer<const Byte>(context_, kInput);
    const Byte* end = data + in.at(in.n - 1, in.h - 1, in.w - 1, in.c);
    const Bytes flip = splat<Bytes>(layer_.encoding.flip);
    const Bytes zero = splat<Bytes>(layer_.encoding.zero_point), stored_zero = zero ^ flip;
    const Byte* lines[kBand];
    Index strides[kBand], lanes = kBlockColumns;
    for (int i = 0; i < kBand; ++i) {
      const Index ty = band * kBand + i, input_y = rows_.input(y, ty);
      lines[i] = reinterpret_cast<const Byte*>(&stored_zero), strides[i] = 0;
      if (ty >= rows_.taps || input_y < 0 || input_y >= in.h) continue;
      lines[i] = data + in.at(image, input_y, 0, channel_), strides[i] = in.w_stride;
      if (end - (lines[i] + (in.w - 1) * in.w_stride) < kBlockColumns) lanes = channels_;
    }
    const Index width = in.w, w_stride = in.w_stride;
    const Index next_y = rows_.input(y + 1, std::min((band + 1) * kBand, rows_.taps) - 1);
    const Byte* upcoming = data + in.at(image, std::clamp<Index>(next_y, 0, in.h - 1), 0, channel_);
    for (; count > 0; --count, x += step, to += kBlockVectors) {
      Bytes values[4] = {};
      const bool is_padding = std::uint64_t(x) >= std::uint64_t(width);
      ACL_UNROLL
      for (int i = 0; i < kBand; ++i) {
        values[i * 4 / kBand] =
            is_padding ? zero : load_first<Bytes>(lines[i] + x * strides[i], lanes) ^ flip;
      }
      __builtin_prefetch(upcoming + x * w_stride);
      interleave(values, to);
    }
  }

  const Int8Layer& layer_;
  const Context& context_;
  const Phase &rows_, &columns_;
  Index channel_, channels_, bands_;
  Finisher finish_;
  Ints *weights_, *staged_;
  Ints start_[kBlockVectors];
};

// An item is some rows, counted through the batch, of one phase.
template <Dot kDot>
void run_items(const Int8DepthwisePlan& plan, Context& context) {
  const Phase* phases = buffer<const Phase>(context, kPhases);
  const Index phase_count = plan.row_phases * plan.column_phases, images = plan.layer.output.n;
  const Index items = ceil_div(images * phases[0].outputs, plan.rows_per_item) * phase_count;
  const Index scratch_bytes = DepthwiseBlock<kDot>::scratch_bytes(plan.layer.filter);
  parallel_for(context, items, scratch_bytes, [&](Index item, void* scratch) {
    const Index phase = item % phase_count, begin = item / phase_count * plan.rows_per_item;
    const Phase& rows = phases[phase / plan.column_phases];
    const Phase& columns = phases[plan.row_phases + phase % plan.column_phases];
    const Index end = std::min(begin + plan.rows_per_item, images * rows.outputs);
    for (Index channel = 0; channel < plan.layer.input.c; channel += kBlockColumns) {
      DepthwiseBlock<kDot> block(plan, context, rows, columns, channel, scratch);
      for (Index row = begin; row < end; ++row)
        block.convolve_row(row / rows.outputs, row % rows.outputs);
    }
  });
}

void int8_depthwise(const Int8DepthwisePlan& plan, Context& context) {
  with_constant<kPairs, kLastDot>(plan.layer.dot, [&](auto dot) {
    if constexpr (decltype(dot)::value != kQuads)
      run_items<Dot(decltype(dot)::value)>(plan, context);
  });
}
ACL_KERNEL(int8_depthwise);

}  // namespace
}  // namespace acl
