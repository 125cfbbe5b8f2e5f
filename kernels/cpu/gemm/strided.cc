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
  const Index pitch = product.target_stride, right_stride = product.right.stride;
  float* target = product.target + row * pitch + column;
  const float* rows[kRows];
  Floats sums[kRows][kVectors] = {};
  ACL_UNROLL
  for (int r = 0; r < kRows; ++r) rows[r] = product.left.data + (row + r) * product.left.row_stride;
  const float* right = product.right.data + column;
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

Factor StridedMultiplier::panel_of(const RightFactor& right, Index depth, Index first,
                                   Index columns) const {
  return Factor::panel(arithmetic_.unit, right.rounded + right_size(arithmetic_, depth, first),
                       round_up(columns, kLanes), arithmetic_.steps(depth), arithmetic_.parts);
}

void StridedMultiplier::round(const LeftFactor& left, Index rows, Index depth) const {
  if (arithmetic_.parts == 0) return;
  round_matrix(arithmetic_, kLeftFactor, Factor::left(left.rounded, rows, arithmetic_.steps(depth)),
               left.data, rows, left.row_stride, depth, left.step_stride);
}

void StridedMultiplier::round(const RightFactor& right, Index depth, Index columns) const {
  for (Index first = 0; arithmetic_.parts && first < columns; first += kSumColumns) {
    const Index width = round_up(std::min<Index>(kSumColumns, columns - first), kLanes);
    round_factor(arithmetic_, kRightFactor, panel_of(right, depth, first, width),
                 {right.data + first, right.stride, depth, width}, false);
  }
}

void StridedMultiplier::operator()(StridedProduct product) const {
  ACL_ASSERT(product.rows > 0 && product.columns > 0 && product.depth >= 0);
  if (arithmetic_.parts == 0 || product.depth == 0) return multiply_floats(product);
  const MatrixUnit unit = arithmetic_.unit;
  const Index rows = product.rows, depth = product.depth, steps = arithmetic_.steps(depth);
  if (!product.left.rounded) product.left.rounded = left_, round(product.left, rows, depth);
  if (!product.right.rounded)
    product.right.rounded = right_, round(product.right, depth, product.columns);

  // The unit stores whole granules of rows, so those that are left over go by way of a finisher.
  const Index whole = product.has_spare_rows ? rows : rows - rows % granule(unit);
  for (Index first = 0; first < product.columns; first += kSumColumns) {
    const Index width = round_up(std::min<Index>(kSumColumns, product.columns - first), kLanes);
    const RoundedProduct rounded(arithmetic_, Factor::left(product.left.rounded, rows, steps),
                                 panel_of(product.right, depth, first, width), steps);
    const auto target = [&](Index row) {
      return product.target + row * product.target_stride + first;
    };
    Upcoming nothing = fetch_meanwhile(unit, nullptr, 0, 0);
    for_each_group(unit, {0, whole}, [&](Range group) {
      StepProduct part = rounded.of(group, width / kLanes);
      part.sums = target(group.begin), part.start = product.adds_to_target ? part.sums : nullptr;
      part.sums_stride = part.start_stride = product.target_stride * sizeof(float);
      multiply_steps(unit, kBfloat16Steps, part, nothing);
    });
    if (whole == rows) continue;
    rounded.finish({whole, rows}, {unit, {0, width, product.adds_to_target}}, nullptr,
                   [&](Index row) { return std::pair(target(row), target(row)); });
  }
}

}  // namespace acl
