#include "kernels/cpu/gemm/strided.h"

#include "kernels/cpu/simd/vector.h"

namespace acl {
namespace {

constexpr int kMostVectors = kVectorRegisters >= 32 ? 4 : 2;

// Eight sums hide a multiply-add's latency, and more than eight rows run out of pointers.
constexpr int most_rows(int vectors) { return 2 * vectors <= kMostVectors ? 8 : 6; }

template <int kRows, int kVectors>
__attribute__((noinline)) void multiply_tile(const StridedProduct& product, Index row,
                                             Index column) {
  ACL_ASSERT(row + kRows <= product.rows && column + (kVectors - 1) * kLanes < product.columns);
  const Index pitch = product.target_stride, right_stride = product.right_stride;
  float* target = product.target + row * pitch + column;
  const float* rows[kRows];
  Floats sums[kRows][kVectors] = {};
  ACL_UNROLL
  for (int r = 0; r < kRows; ++r) rows[r] = product.left.data + (row + r) * product.left.row_stride;
  const float* right = product.right + column;
  const Index step = product.left.step_stride;
  _Pragma("GCC unroll 2") for (Index left = product.depth, at = 0; left > 0;
                               --left, at += step, right += right_stride) {
    Floats factors[kVectors];
    ACL_UNROLL
    for (int v = 0; v < kVectors; ++v) factors[v] = load<Floats>(right + v * kLanes);
    ACL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Floats value = splat<Floats>(rows[r][at]);
      ACL_UNROLL
      for (int v = 0; v < kVectors; ++v) add_product(sums[r][v], value, factors[v]);
    }
  }
  const bool adds = product.adds_to_target;
  ACL_UNROLL
  for (int r = 0; r < kRows; ++r, target += pitch) {
    ACL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (adds) sums[r][v] += load<Floats>(target + v * kLanes);
      store(target + v * kLanes, sums[r][v]);
    }
  }
}

}  // namespace

void multiply_strided(const StridedProduct& product) {
  ACL_ASSERT(product.rows > 0 && product.columns > 0 && product.depth >= 0);
  for_each_even_tile<kMostVectors>(ceil_div(product.columns, kLanes), [&](Range block) {
    with_constant<1, kMostVectors>(block.size(), [&](auto vectors) {
      constexpr int kVectors = decltype(vectors)::value, kMostRows = most_rows(kVectors);
      for_each_even_tile<kMostRows>(product.rows, [&](Range tile) ACL_LAMBDA {
        with_constant<1, kMostRows>(tile.size(), [&](auto rows) {
          multiply_tile<decltype(rows)::value, kVectors>(product, tile.begin, block.begin * kLanes);
        });
      });
    });
  });
}

}  // namespace acl
