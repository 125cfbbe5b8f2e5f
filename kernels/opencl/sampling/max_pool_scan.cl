// Writes the codes by the rule of `lax.reduce_window`. It scans a window, with padding as minus
// infinity, and moves on to each value unless the one that it holds is as large.

#include "max_pool_codes.cl"

__kernel void max_pool_scan(__global const STORED(DTYPE) * restrict large,
                            __global STORED(CODE) * restrict codes, const DerivativePlan plan) {
  if (get_global_id(0) >= plan.walk.items) return;
  const Place at = first_lane_of(plan.walk, get_global_id(0));
  const Lanes from = lanes_of(plan.large, at, plan.images);
  const index_t top = at.band * (index_t)plan.rows.stride.value - (index_t)plan.rows.before;
  const index_t left =
      at.column * (index_t)plan.columns.stride.value - (index_t)plan.columns.before;

  float best[LANES];
  codes_t found;
  EACH (l, LANES) best[l] = NAN, found.lane[l] = 0;
#pragma unroll 1
  for (index_t y = top; y < top + (index_t)plan.rows.window; ++y) {
#pragma unroll 1
    for (index_t x = left; x < left + (index_t)plan.columns.window; ++x) {
      const int is_pixel =
          y >= 0 && y < (index_t)plan.rows.inputs && x >= 0 && x < (index_t)plan.columns.inputs;
      const index_t pixel = pixel_at(plan.large, at, is_pixel ? y : 0, is_pixel ? x : 0);
      const values_t values = load_values(large, pixel, from);
      const index_t code = 1 + (y - first_input(plan.rows, at.band)) * (index_t)plan.pitch.value +
                           x - first_input(plan.columns, at.column);
      EACH (l, LANES) {
        const float value = is_pixel ? WIDEN(DTYPE)(values.lane[l]) : -INFINITY;
        if (!(best[l] >= value)) best[l] = value, found.lane[l] = is_pixel ? code : 0;
      }
    }
  }
  store_codes(codes, pixel_at(plan.small, at, at.band, at.column),
              lanes_of(plan.small, at, plan.images), found);
}
