#include "kernels/cpu/quantized/epilogue.h"

namespace acl {

template <StageKind kKind, int kResidualSign, int kVectors>
void Finisher::run(const Finisher& self, const Ints* sums, Pixels pixels, Index count) {
  const PixelFinisher<kKind, kResidualSign, kVectors> finish(self);
  const Index channel = self.channel_, offset = self.offset_;
  for (Index i = 0; i < count; ++i, sums += kBlockVectors) {
    finish(sums, pixels.targets[i] + offset, kResidualSign ? pixels.addends[i] + channel : nullptr);
  }
}

Finisher::Finisher(const OutputStage& stage, const Context& context, Index channel, Index columns)
    : channel_(channel),
      columns_(columns),
      offset_(channel * stage.result_bytes()),
      has_residual_(context.buffers[kResidual]),
      has_table_(context.buffers[kActivationTable]) {
  ACL_ASSERT(0 < columns && columns <= kBlockColumns);
  ACL_ASSERT(channel + kBlockColumns <= stage.factors_stride);  // factors are read in whole blocks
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
  if (has_table_) spread_table(table_, buffer<const Byte>(context, kActivationTable));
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
      run_ = stage.kind == kReal ? run<kReal, kSign, kVectors> : run<kRounded, kSign, kVectors>;
    });
    if (stage.kind == kSums) run_ = run<kSums, 0, kVectors>;
    if (stage.kind == kFixedPoint) run_ = run<kFixedPoint, 0, kVectors>;
  });
}

}  // namespace acl
