// What every 8-bit convolution kernel shares: its plan's start, its buffers, and the output stage
// that turns int32 sums into results. tensor/output_stage.py defines the arithmetic.
#pragma once

#include "kernels/cpu/conv/panels.h"
#include "kernels/cpu/gemm/pipeline.h"

namespace acl {

// Sums are made a block of channels at a time, as many as narrow to one vector of bytes.
constexpr int kBlockVectors = 4, kBlockColumns = kBlockVectors * kLanes;

// Kernels see every 8-bit tensor as unsigned: `stored ^ flip`, with the zero point moved to match.
// The input of kSignedQuads is made signed in the same way.
struct Encoding {
  Index flip, zero_point;

  // The stored values less the zero point.
  ACL_INLINE Shorts centred(Vector<Byte, kVectorBytes / 2> stored) const {
    return as_shorts(stored ^ Byte(flip)) - std::int16_t(zero_point);
  }
};

// kByRow is kReal and then `finish_rows`, whose result is dense and whose residual is float32.
enum StageKind : Index { kSums, kReal, kRounded, kFixedPoint, kByRow };

// ops/quantized/conversion.py defines the arithmetic.
struct RowEnding {
  Activation activation;
  Index middle, columns;

  // `range` is a row's lowest value and its step. The bias and the residual are still to come.
  ACL_INLINE Floats operator()(Floats sum, const float* range, Floats totals) const {
    const Floats step = splat<Floats>(range[1]), centre = range[0] + float(middle) * step;
    return multiply_add(sum, step, centre * totals);
  }
};

struct OutputStage {
  StageKind kind;
  Encoding result, residual;
  double residual_scale, low, high;
  Index factors_stride;
  RowEnding by_row;

  Index result_bytes() const { return kind == kRounded || kind == kFixedPoint ? 1 : 4; }
  Index residual_bytes() const { return kind == kByRow ? 4 : 1; }
};

struct Int8Layer {
  Image input, output, residual;
  FilterBank bank;
  Encoding encoding;  // of the input
  OutputStage stage;
  Dot dot;
};

// The buffers up to kPhases are a float layer's. The factors are a float32 scale for each channel,
// or a row of multipliers and a row of shifts. Only some kernels take the weights' zero points.
// Those tables have a block of padding after each row. An activation's has 256 bytes, or is null.
// The last three are kByRow's.
enum Int8Buffer {
  kFactors = kPhases + 1,
  kWeightZeroPoints,
  kInt8Output,
  kActivationTable,
  kRanges,
  kTotals,
  kRowBias
};

// Points the first `count` entries at pixels of one row, `step` apart.
ACL_INLINE void point_at(Pixels pixels, const Int8Layer& layer, const Context& context, Index image,
                         Index y, Index x, Index step, Index count) {
  const auto point = [&](auto* table, auto* data, const Image& shape, Index size) ACL_LAMBDA {
    const Index first = shape.at(image, y, x) * size, stride = step * shape.w_stride * size;
    for (Index i = 0; i < count; ++i) table[i] = data + first + i * stride;
  };
  point(pixels.targets, buffer<Byte>(context, kInt8Output), layer.output,
        layer.stage.result_bytes());
  if (const Byte* residual = buffer<const Byte>(context, kResidual))
    point(pixels.addends, residual, layer.residual, layer.stage.residual_bytes());
}

// The output stage, set up for one block of channels.
class Finisher {
 public:
  Finisher(const OutputStage& stage, const Context& context, Index channel, Index columns);

  // `sums` has kBlockVectors for each pixel.
  void operator()(const Ints* sums, Pixels pixels, Index count) const {
    run_(*this, sums, pixels, count);
  }

  // Starts to fetch what finishing these pixels will touch.
  ACL_INLINE void prefetch(Pixels pixels, Index count) const {
    pixels.prefetch(count, result_, residual_);
  }

  Index vectors() const { return ceil_div(columns_, kLanes); }
  bool is_slow() const { return stage_.by_row.activation.needs_pass(); }
  const Ints* bias() const { return bias_; }

 private:
  template <StageKind, int, int>
  friend class PixelFinisher;

  template <StageKind kKind, int kResidualSign, int kVectors>
  static void run(const Finisher& self, const Ints* sums, Pixels pixels, Index count);

  static void run_by_row(const Finisher& self, const Ints* sums, Pixels pixels, Index count);

  const OutputStage& stage_;
  const Context& context_;
  Ints bias_[kBlockVectors], factors_[kBlockVectors], shifts_[kBlockVectors];
  Ints residual_zero_point_;
  Floats residual_scale_, low_, high_;
  Shorts zero_point_;
  Bytes lowest_, highest_, flip_;
  Bytes table_[16];
  Index channel_, columns_;
  Range result_, residual_;  // the bytes of a row
  bool has_table_;
  void (*run_)(const Finisher&, const Ints*, Pixels, Index);
};

ACL_INLINE Ints fixed_point(Ints sums, Ints multipliers, Ints shifts) {
  const Words left = Words(shifts < 0 ? -shifts : 0), right = Words(shifts < 0 ? 0 : shifts);
  const Ints scaled = doubled_high_half(Ints(Words(sums) << left), multipliers);
  const Words half = splat<Words>(1) << right >> 1;
  const Ints size = Ints((Words(scaled < 0 ? -scaled : scaled) + half) >> right);
  return scaled < 0 ? -size : size;
}

// The arithmetic of a Finisher. It holds copies, which stay in registers although stores of bytes
// might alias anything. kResidualSign is -1 for int8, 1 for uint8 and 0 for no residual.
template <StageKind kKind, int kResidualSign, int kVectors>
class PixelFinisher {
 public:
  ACL_INLINE explicit PixelFinisher(const Finisher& shared)
      : residual_zero_point_(shared.residual_zero_point_),
        residual_scale_(shared.residual_scale_),
        low_(shared.low_),
        high_(shared.high_),
        zero_point_(shared.zero_point_),
        lowest_(shared.lowest_),
        highest_(shared.highest_),
        flip_(shared.flip_),
        table_(shared.has_table_ ? shared.table_ : nullptr),
        columns_(shared.columns_) {
    ACL_UNROLL
    for (int v = 0; v < kVectors; ++v)
      factors_[v] = shared.factors_[v], shifts_[v] = shared.shifts_[v];
  }

  // The pointers are to the block's first channel.
  ACL_INLINE void operator()(const Ints* sums, Byte* target, const Byte* addend) const {
    Ints steps[kBlockVectors] = {};
    ACL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Index lanes = v + 1 < kVectors ? kLanes : columns_ - v * kLanes;
      Floats real = __builtin_convertvector(sums[v], Floats) * Floats(factors_[v]);
      if (kResidualSign) {
        const Ints stored = load_as_ints<(kResidualSign < 0)>(addend + v * kLanes, lanes);
        real += __builtin_convertvector(stored - residual_zero_point_, Floats) * residual_scale_;
      }
      real = real < high_ ? real : high_;
      if (kKind == kSums) store_first(target + v * kVectorBytes, sums[v], lanes);
      if (kKind == kReal) store_first(target + v * kVectorBytes, real < low_ ? low_ : real, lanes);
      if (kKind == kRounded) steps[v] = round_to_ints(real);
      if (kKind == kFixedPoint) steps[v] = fixed_point(sums[v], factors_[v], shifts_[v]);
    }
    if (kKind == kSums || kKind == kReal) return;
    Bytes stored = narrow(steps, zero_point_);
    if (kKind == kFixedPoint) stored = stored < highest_ ? stored : highest_;
    stored = (stored < lowest_ ? lowest_ : stored) ^ flip_;
    store_first(target, table_ ? look_up(table_, stored) : stored, columns_);
  }

 private:
  Ints factors_[kVectors], shifts_[kVectors], residual_zero_point_;
  Floats residual_scale_, low_, high_;
  Shorts zero_point_;
  Bytes lowest_, highest_, flip_;
  const Bytes* table_;
  Index columns_;
};

}  // namespace acl
