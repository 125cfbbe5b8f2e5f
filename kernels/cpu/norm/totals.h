// Adds up the sums that a gradient's items have each taken over their own rows.
#pragma once

#include "kernels/cpu/base/kernel.h"

namespace acl {

// `sums` holds `items` rows, which are `pitch` apart. A null `total` is not wanted.
inline void add_item_sums(Context& context, const float* sums, Index items, Index pitch,
                          Index channels, float* total) {
  constexpr Index kPiece = 64;
  if (!total) return;
  parallel_ranges(context, channels, kPiece, [&](Index begin, Index end) {
    double totals[kPiece] = {};  // a large image has thousands of items
    for (Index item = 0; item < items; ++item) {
      for (Index c = begin; c < end; ++c) totals[c - begin] += sums[item * pitch + c];
    }
    std::copy_n(totals, end - begin, total + begin);
  });
}

}  // namespace acl
