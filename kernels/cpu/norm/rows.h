// Reductions along dense rows, a few at a time, so that short rows share the work of folding their
// lanes. Lane r of each result belongs to row r.
#pragma once

#include "kernels/cpu/base/kernel.h"
#include "kernels/cpu/simd/vector.h"

namespace acl {

constexpr int kTileRows = 4;

// A tile that is short repeats its last row.
struct RowTile {
  Index first, count, length;

  Index row(int r) const { return first + std::min<Index>(r, count - 1); }
  Index start(int r) const { return row(r) * length; }
};

template <class Body>
ACL_INLINE void for_each_row_tile(Range rows, Index length, const Body& body) {
  for (Index row = rows.begin; row < rows.end; row += kTileRows)
    body(RowTile{row, std::min<Index>(kTileRows, rows.end - row), length});
}

// Calls body(r, column, lanes) for each vector of each row.
template <class Body>
ACL_INLINE void for_each_row_vector(Range columns, const Body& body) {
  for_each_vector(columns.size(), [&](Index c, Index lanes) ACL_LAMBDA {
    ACL_UNROLL
    for (int r = 0; r < kTileRows; ++r) body(r, columns.begin + c, lanes);
  });
}

// `values` in the first `lanes`, and `fill` in the rest.
ACL_INLINE Floats first_lanes(Floats values, Index lanes, float fill = 0) {
  if (lanes >= kLanes) return values;
  Ints numbers;
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers < int(lanes) ? values : splat<Floats>(fill);
}

struct TwoSums {
  Floats first, second;
};

// The sums along each row of the two vectors that terms(r, column, lanes) gives.
template <class Terms>
ACL_INLINE TwoSums sum_rows(Index length, const Terms& terms) {
  constexpr Index kBlock = 256 * kLanes;  // a longer running sum would lose digits
  TwoSums total = {};
  for (Index begin = 0; begin < length; begin += kBlock) {
    Floats first[kTileRows] = {}, second[kTileRows] = {};
    for_each_row_vector({begin, std::min(length, begin + kBlock)},
                        [&](int r, Index c, Index lanes) ACL_LAMBDA {
                          const TwoSums each = terms(r, c, lanes);
                          first[r] += first_lanes(each.first, lanes);
                          second[r] += first_lanes(each.second, lanes);
                        });
    fold<kTileRows>(first, kAdd), fold<kTileRows>(second, kAdd);
    total.first += first[0], total.second += second[0];
  }
  return total;
}

}  // namespace acl
