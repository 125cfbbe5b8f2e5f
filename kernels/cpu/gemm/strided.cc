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

void multiply_floats(const StridedProduct& product) {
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

}  // namespace

void StridedMultiplier::operator()(const StridedProduct& product) const {
  ACL_ASSERT(product.rows > 0 && product.columns > 0 && product.depth >= 0);
  if (arithmetic_.parts == 0 || product.depth == 0) return multiply_floats(product);
  const LeftFactor& left = product.left;
  for_each_chunk({0, product.depth}, kMostDepth, [&](Range depth) {
    const Index steps = arithmetic_.steps(depth.size());
    const bool adds = product.adds_to_target || depth.begin > 0;
    for_each_chunk({0, product.rows}, kMostRows, [&](Range rows) {
      round_matrix(arithmetic_, kLeftFactor, left_,
                   left.data + rows.begin * left.row_stride + depth.begin * left.step_stride,
                   rows.size(), left.row_stride, depth.size(), left.step_stride);
      for (Index column = 0; column < product.columns; column += kSumColumns) {
        const Index width =
            round_up(std::min<Index>(kSumColumns, product.columns - column), kLanes);
        const Rounded panel = {panel_, width, width * steps};
        const float* right = product.right + depth.begin * product.right_stride + column;
        round_factor(arithmetic_, kRightFactor, panel,
                     {right, product.right_stride, depth.size(), width}, false);
        float* first = product.target + rows.begin * product.target_stride + column;
        multiply_and_finish(arithmetic_, left_, panel, rows.size(), steps, Ending::none(width),
                            nullptr, [&](Index row) {
                              float* target = first + row * product.target_stride;
                              return RowEnd{target, adds ? target : nullptr};
                            });
      }
    });
  });
}

}  // namespace acl
