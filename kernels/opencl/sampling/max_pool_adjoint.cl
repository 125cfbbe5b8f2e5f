// The gradient for any windows. An item has ROWS inputs, and visits the windows that hold any of
// them, two columns at a time.

#include "max_pool_codes.cl"

__kernel void max_pool_adjoint(__global const STORED(CODE) * restrict codes,
                               __global const STORED(DTYPE) * restrict small,
                               __global STORED(DTYPE) * restrict large, const DerivativePlan plan) {
  if (get_global_id(0) >= plan.walk.items) return;
  const Place at = first_lane_of(plan.walk, get_global_id(0));
  const Lanes from = lanes_of(plan.small, at, plan.images);
  const index_t top = at.band * ROWS, pitch = plan.pitch.value;
  const index_t left = first_window(plan.columns, at.column);
  const index_t right = last_window(plan.columns, at.column);
  const index_t bottom = last_window(plan.rows, top + ROWS - 1);

  float sums[ROWS][LANES];
  EACH (r, ROWS)
    EACH (l, LANES) sums[r][l] = 0;
#pragma unroll 1
  for (index_t y = first_window(plan.rows, top); y <= bottom; ++y) {
#pragma unroll 1
    for (index_t x = left; x <= right; x += 2) {
      codes_t found[2];
      values_t changes[2];
      EACH (k, 2) {
        const index_t window = pixel_at(plan.small, at, y, min(x + k, right));
        found[k] = load_codes(codes, window, from), changes[k] = load_values(small, window, from);
      }
      EACH (k, 2) {
        if (x + k > right) continue;
        const index_t code = 1 + (top - first_input(plan.rows, y)) * pitch + at.column -
                             first_input(plan.columns, x + k);
        EACH (r, ROWS)
          EACH (l, LANES) {
            if (found[k].lane[l] != 0 && found[k].lane[l] == code + r * pitch)
              sums[r][l] += WIDEN(DTYPE)(changes[k].lane[l]);
          }
      }
    }
  }
  EACH (r, ROWS) {
    if (top + r >= (index_t)plan.rows.inputs) continue;
    values_t pack;
    EACH (l, LANES) pack.lane[l] = NARROW(DTYPE)(sums[r][l]);
    store_values(large, pixel_at(plan.large, at, top + r, at.column),
                 lanes_of(plan.large, at, plan.images), pack);
  }
}
