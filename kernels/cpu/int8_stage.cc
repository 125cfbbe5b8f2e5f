#include "kernels/cpu/int8_stage.h"

namespace acl {
namespace {

ACL_INLINE Ints fixed_point(Ints sums, Ints multipliers, Ints shifts) {
  const Words left = Words(shifts < 0 ? -shifts : 0), right = Words(shifts < 0 ? 0 : shifts);
  const Ints scaled = doubled_high_half(Ints(Words(sums) << left), multipliers);
  const Words half = splat<Words>(1) << right >> 1;
  const Ints size = Ints((Words(scaled < 0 ? -scaled : scaled) + half) >> right);
  return scaled < 0 ? -size : size;
}

}  // namespace

// kResidualSign is -1 for int8, 1 for uint8 and 0 for no residual.
template <OutputStage::Kind kKind, int kResidualSign, int kVectors>
void Finisher::run(const Finisher& shared, const Ints* sums, Pixels pixels, Index count) {
  // Copies, which stay in registers although the stores of bytes might alias anything.
  Ints factors[kVectors], shifts[kVectors];
  ACL_UNROLL
  for (int v = 0; v < kVectors; ++v) factors[v] = shared.factors_[v], shifts[v] = shared.shifts_[v];
  const Index channel = shared.channel_, columns = shared.columns_, offset = shared.offset_;
  const Floats low = shared.low_, high = shared.high_, residual_scale = shared.residual_scale_;
  const Ints residual_zero_point = shared.residual_zero_point_;
  const Shorts zero_point = shared.zero_point_;
  const Bytes lowest = shared.lowest_, highest = shared.highest_, flip = shared.flip_;

  for (Index i = 0; i < count; ++i, sums += kBlockVectors) {
    Byte* target = pixels.targets[i] + offset;
    const Byte* addend = kResidualSign ? pixels.addends[i] + channel : nullptr;
    Ints steps[kBlockVectors] = {};
    ACL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Index lanes = v + 1 < kVectors ? kLanes : columns - v * kLanes;
      Floats real = __builtin_convertvector(sums[v], Floats) * Floats(factors[v]);
      if (kResidualSign) {
        const Ints stored = load_as_ints<(kResidualSign < 0)>(addend + v * kLanes, lanes);
        real += __builtin_convertvector(stored - residual_zero_point, Floats) * residual_scale;
      }
      real = real < high ? real : high;
      if (kKind == OutputStage::kSums) store_first(target + v * kVectorBytes, sums[v], lanes);
      if (kKind == OutputStage::kReal)
        store_first(target + v * kVectorBytes, real < low ? low : real, lanes);
      if (kKind == OutputStage::kRounded) steps[v] = round_to_ints(real);
      if (kKind == OutputStage::kFixedPoint) steps[v] = fixed_point(sums[v], factors[v], shifts[v]);
    }
    if (kKind == OutputStage::kSums || kKind == OutputStage::kReal) continue;
    Bytes stored = narrow(steps, zero_point);
    if (kKind == OutputStage::kFixedPoint) stored = stored < highest ? stored : highest;
    store_first(target, (stored < lowest ? lowest : stored) ^ flip, columns);
  }
}

Finisher::Finisher(const OutputStage& stage, const Context& context, Index channel, Index columns)
    : channel_(channel),
      columns_(columns),
      offset_(channel * stage.result_bytes()),
      has_residual_(context.buffers[kResidual]) {
  const std::int32_t* bias = buffer<const std::int32_t>(context, kBias);
  const std::int32_t* factors = buffer<const std::int32_t>(context, kFactors) + channel;
  for (int v = 0; v < kBlockVectors; ++v) {
    const Index first = v * kLanes;
    bias_[v] = Ints{};
    if (bias && first < columns)
      bias_[v] = load_first<Ints>(bias + channel + first, columns - first);
    factors_[v] = load<Ints>(factors + first);
    shifts_[v] = load<Ints>(factors + stage.factors_stride + first);
  }
  residual_zero_point_ = splat<Ints>(stage.residual.zero_point - stage.residual.flip);
  residual_scale_ = splat<Floats>(stage.residual_scale);
  low_ = splat<Floats>(stage.low), high_ = splat<Floats>(stage.high);
  zero_point_ = splat<Shorts>(stage.result.zero_point), flip_ = splat<Bytes>(stage.result.flip);
  lowest_ = splat<Bytes>(std::clamp(stage.low + stage.result.zero_point, 0.0, 255.0));
  highest_ = splat<Bytes>(std::clamp(stage.high + stage.result.zero_point, 0.0, 255.0));

  const int sign = !has_residual_ ? 0 : stage.residual.flip ? -1 : 1;
  with_constant<1, kBlockVectors>(ceil_div(columns, kLanes), [&](auto vectors) {
    constexpr int kVectors = decltype(vectors)::value;
    with_constant<-1, 1>(sign, [&](auto residual) {
      constexpr int kSign = decltype(residual)::value;
      run_ = stage.kind == OutputStage::kReal ? run<OutputStage::kReal, kSign, kVectors>
                                              : run<OutputStage::kRounded, kSign, kVectors>;
    });
    if (stage.kind == OutputStage::kSums) run_ = run<OutputStage::kSums, 0, kVectors>;
    if (stage.kind == OutputStage::kFixedPoint) run_ = run<OutputStage::kFixedPoint, 0, kVectors>;
  });
}

}  // namespace acl
