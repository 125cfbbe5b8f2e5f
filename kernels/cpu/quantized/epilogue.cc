#include "kernels/cpu/quantized/epilogue.h"

namespace acl {

template <StageKind kKind, int kResidualSign, int kVectors>
void Finisher::run(const Finisher& self, const Ints* sums, Pixels pixels, Index count) {
  const PixelFinisher<kKind, kResidualSign, kVectors> finish(self);
  const Index channel = self.channel_, offset = self.result_.begin;
  for (Index i = 0; i < count; ++i, sums += kBlockVectors) {
    finish(sums, pixels.targets[i] + offset, kResidualSign ? pixels.addends[i] + channel : nullptr);
  }
}

void Finisher::run_by_row(const Finisher& self, const Ints* sums, Pixels pixels, Index count) {
  const RowEnding ending = self.stage_.by_row;
  const Context& context = self.context_;
  const Index channel = self.channel_, columns = self.columns_;
  const float *totals = buffer<float>(context, kTotals), *bias = buffer<float>(context, kRowBias);
  const Clamp clamp(ending.activation);
  const bool has_residual = !self.residual_.empty(), needs_pass = ending.activation.needs_pass();
  for (Index i = 0; i < count; ++i, sums += kBlockVectors) {
    float* target = reinterpret_cast<float*>(pixels.targets[i]);
    const float* range = buffer<float>(context, kRanges) +
                         (target - buffer<float>(context, kInt8Output)) / ending.columns * 2;
    Floats values[kBlockVectors];
    for_each_vector(columns, [&](Index at, Index lanes) ACL_LAMBDA {
      const Index v = std::size_t(at) / kLanes, column = channel + at;
      const Floats real = __builtin_convertvector(sums[v], Floats) * Floats(self.factors_[v]);
      Floats y = ending(real, range, load_first<Floats>(totals + column, lanes));
      if (bias) y += load_first<Floats>(bias + column, lanes);
      if (has_residual) y += load_first<Floats>(pixels.addends[i] + column * sizeof(float), lanes);
      values[v] = clamp(y);
    });
    if (needs_pass)
      ending.activation.apply(reinterpret_cast<float*>(values), round_up(columns, kLanes));
    for_each_vector(columns, [&](Index at, Index lanes) ACL_LAMBDA {
      store_first(target + channel + at, values[std::size_t(at) / kLanes], lanes);
    });
  }
}

Finisher::Finisher(const OutputStage& stage, const Context& context, Index channel, Index columns)
    : stage_(stage),
      context_(context),
      channel_(channel),
      columns_(columns),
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

  const auto span = [&](Index size) { return Range{channel * size, (channel + columns) * size}; };
  result_ = span(stage.result_bytes());
  residual_ = span(context.buffers[kResidual] ? stage.residual_bytes() : 0);
  const int sign = residual_.empty() ? 0 : stage.residual.flip ? -1 : 1;
  with_constant<1, kBlockVectors>(ceil_div(columns, kLanes), [&](auto vectors) {
    constexpr int kVectors = decltype(vectors)::value;
    with_constant<-1, 1>(sign, [&](auto residual) {
      constexpr int kSign = decltype(residual)::value;
      run_ = stage.kind == kReal ? run<kReal, kSign, kVectors> : run<kRounded, kSign, kVectors>;
    });
    if (stage.kind == kSums) run_ = run<kSums, 0, kVectors>;
    if (stage.kind == kFixedPoint) run_ = run<kFixedPoint, 0, kVectors>;
  });
  if (stage.kind == kByRow) run_ = run_by_row;
}

}  // namespace acl
