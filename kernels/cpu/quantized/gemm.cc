#include "kernels/cpu/quantized/gemm.h"

namespace acl {
namespace {

// With sixteen registers a block takes two passes.
constexpr int kTileVectors = kVectorRegisters >= 32 ? 4 : 2;

template <Dot kDot, int kRows, int kVectors>
__attribute__((noinline)) void tile(Int8Product& product, Index row, Index vector, Ints* out) {
  ACL_ASSERT(vector + kVectors <= product.vectors && product.vectors <= kBlockVectors);
  ACL_ASSERT(product.steps >= 0 && product.inputs && product.start);
  Ints sums[kRows][kVectors];
  const Byte* inputs[kRows];
  ACL_UNROLL
  for (int r = 0; r < kRows; ++r) {
    inputs[r] = product.inputs[row + r];
    ACL_UNROLL
    for (int v = 0; v < kVectors; ++v)
      sums[r][v] = product.start[r * product.start_stride + vector + v];
  }
  const Index width = kTileVectors == kBlockVectors ? kVectors : product.vectors;
  const Index end = product.input_offset + 4 * product.steps;
  const Index upcoming_step = product.upcoming_step;
  const char* upcoming = product.upcoming;
  const Ints* panel = product.panel + vector;
  Index k = product.input_offset;
  if constexpr (kMultipliesByLane) {
    _Pragma("GCC unroll 1") for (; k + kVectorBytes <= end; k += kVectorBytes) {
      Ints x[kRows];
      ACL_UNROLL
      for (int r = 0; r < kRows; ++r) x[r] = load<Ints>(inputs[r] + k);
      for_each_lane([&](auto lane) ACL_LAMBDA {
        __builtin_prefetch(upcoming, 0, 2);
        ACL_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Ints weights = load<Ints>(panel + v);
          ACL_UNROLL
          for (int r = 0; r < kRows; ++r)
            sums[r][v] = dot_add<kDot>(sums[r][v], x[r], lane, weights);
        }
        upcoming += upcoming_step, panel += width;
      });
    }
  }
  _Pragma("GCC unroll 1") for (; k < end; k += 4, panel += width) {
    __builtin_prefetch(upcoming, 0, 2);
    upcoming += upcoming_step;
    Ints weights[kVectors];
    ACL_UNROLL
    for (int v = 0; v < kVectors; ++v) weights[v] = load<Ints>(panel + v);
    ACL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Ints x = splat<Ints>(load<std::int32_t>(inputs[r] + k));
      ACL_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = dot_add<kDot>(sums[r][v], x, weights[v]);
    }
  }
  if (vector == 0) product.upcoming = upcoming;
  ACL_UNROLL
  for (int r = 0; r < kRows; ++r) {
    ACL_UNROLL
    for (int v = 0; v < kVectors; ++v) out[r * kBlockVectors + vector + v] = sums[r][v];
  }
}

}  // namespace

void multiply_tile(Dot dot, Int8Product& product, Range rows, Ints* sums) {
  for (Index first = 0; first < product.vectors; first += kTileVectors) {
    const Index width = std::min<Index>(kTileVectors, product.vectors - first);
    with_dot(dot, [&](auto kind) ACL_LAMBDA {
      with_constant<1, kTileVectors>(width, [&](auto vectors) ACL_LAMBDA {
        with_constant<1, kTileRows>(rows.size(), [&](auto height) ACL_LAMBDA {
          tile<decltype(kind)::value, decltype(height)::value, decltype(vectors)::value>(
              product, rows.begin, first, sums);
        });
      });
    });
  }
}

}  // namespace acl
