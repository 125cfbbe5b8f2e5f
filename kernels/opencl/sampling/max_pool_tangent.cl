// Picks the value that each code points at.

#include "max_pool_codes.cl"

__kernel void max_pool_tangent(__global const STORED(CODE) * restrict codes,
                               __global const STORED(DTYPE) * restrict large,
                               __global STORED(DTYPE) * restrict small, const DerivativePlan plan) {
  if (get_global_id(0) >= plan.walk.items) return;
  const Place at = first_lane_of(plan.walk, get_global_id(0));
  const Lanes from = lanes_of(plan.large, at, plan.images);
  const Lanes to = lanes_of(plan.small, at, plan.images);
  const index_t own = pixel_at(plan.small, at, at.band, at.column);
  const codes_t found = load_codes(codes, own, to);
  values_t picked;
  EACH (l, LANES) {
    picked.lane[l] = 0;
    if (found.lane[l] == 0) continue;
    index_t y = found.lane[l] - 1;
    const index_t x = take(&y, plan.pitch) + first_input(plan.columns, at.column);
    const index_t pixel = pixel_at(plan.large, at, y + first_input(plan.rows, at.band), x);
    picked.lane[l] = large[PACKED ? pixel * LANES + l : pixel + min(l, from.last) * from.stride];
  }
  store_values(small, own, to, picked);
}
