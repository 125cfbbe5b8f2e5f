// A tile of sums that stays in registers, and the steps that a matrix product takes on it.
#pragma once

#include "kernels/cpu/base/kernel.h"
#include "kernels/cpu/simd/vector.h"

namespace acl {

// As many rows as leave registers for the panel's row and a broadcast, and for a pointer each. By
// lane, each row holds its next inputs in a register, and the panel passes through two.
constexpr int max_rows(int vectors) {
  return std::min(8, kMultipliesByLane ? (kVectorRegisters - 2) / (vectors + 1)
                                       : (kVectorRegisters - 1) / vectors - 1);
}

constexpr int kUnroll = 4;  // steps
static_assert(!kMultipliesByLane || kUnroll == kLanes);

template <int kRows, int kVectors>
struct TileSums {
  Floats sums[kRows][kVectors];

  // Adds one row of the panel, times a value for each row of the tile, and moves on to the next.
  template <class ValueOfRow>
  ACL_INLINE void step(const float*& panel, const ValueOfRow& value_of_row,
                       Index panel_stride = kVectors * kLanes) {
    Floats weights[kVectors];
    ACL_UNROLL
    for (int v = 0; v < kVectors; ++v) weights[v] = load<Floats>(panel + v * kLanes);
    panel += panel_stride;
    ACL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Floats value = splat<Floats>(value_of_row(r));
      ACL_UNROLL
      for (int v = 0; v < kVectors; ++v) add_product(sums[r][v], value, weights[v]);
    }
  }

  // The kLanes steps that start at inputs[r][k].
  ACL_INLINE void steps_by_lane(const float*& panel, const float* const* inputs, Index k,
                                Index panel_stride = kVectors * kLanes) {
    Floats values[kRows];
    ACL_UNROLL
    for (int r = 0; r < kRows; ++r) values[r] = load<Floats>(inputs[r] + k);
    for_each_lane([&](auto lane) ACL_LAMBDA {
      ACL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Floats weights = load<Floats>(panel + v * kLanes);
        ACL_UNROLL
        for (int r = 0; r < kRows; ++r)
          sums[r][v] = multiply_add(values[r], lane, weights, sums[r][v]);
      }
      panel += panel_stride;
    });
  }

  // Calls visit(sum, row, first column, lanes) for each vector of a tile with so many columns.
  template <class Visit>
  ACL_INLINE void for_each(Index columns, const Visit& visit) {
    ACL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      ACL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        visit(sums[r][v], r, v * kLanes, v + 1 < kVectors ? kLanes : columns - v * kLanes);
      }
    }
  }
};

}  // namespace acl
