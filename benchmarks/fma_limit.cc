// Independent multiply-adds on registers: the most that one core can do at a vector width.
typedef float Floats __attribute__((vector_size(VECTOR_BYTES)));

// Returns the number of floating-point operations done.
extern "C" double multiply_add(long rounds, float* unknown) {
  constexpr int kChains = 12;
  const Floats factor = *unknown - Floats{};
  Floats sums[kChains];
  for (int i = 0; i < kChains; ++i) sums[i] = factor * float(i);
  for (long round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (Floats& sum : sums) sum = sum * factor + factor;
  }
  for (const Floats& sum : sums) {
    for (int lane = 0; lane < VECTOR_BYTES / 4; ++lane) *unknown += sum[lane];
  }
  return 2.0 * rounds * kChains * (VECTOR_BYTES / 4);
}
