// The gradient for windows of up to ROWS rows that leave no gaps, where at most TAPS in a row hold
// one input. An item goes down a band of windows with the sums of ROWS inputs in registers, and
// writes those that the windows have left behind.

#include "max_pool_codes.cl"

__kernel void max_pool_rolling_adjoint(__global const STORED(CODE) * restrict codes,
                                       __global const STORED(DTYPE) * restrict small,
                                       __global STORED(DTYPE) * restrict large,
                                       const DerivativePlan plan) {
  if (get_global_id(0) >= plan.walk.items) return;
  const Place at = first_lane_of(plan.walk, get_global_id(0));
  const Lanes from = lanes_of(plan.small, at, plan.images),
              to = lanes_of(plan.large, at, plan.images);
  const index_t left = first_window(plan.columns, at.column);
  const index_t right = last_window(plan.columns, at.column);
  index_t offsets[TAPS];
  int first_codes[TAPS];  // of this column in each window's first row
  EACH (k, TAPS) {
    offsets[k] = pixel_at(plan.small, at, 0, min(left + k, right));
    first_codes[k] =
        left + k > right ? INT_MIN / 2 : 1 + at.column - first_input(plan.columns, left + k);
  }

  const int before = plan.rows.before, pitch = plan.pitch.value;
  const int own = at.band * (int)plan.band_windows, top = max(own * STRIDE - before, 0);
  const int end = min((own + (int)plan.band_windows) * STRIDE - before, (int)plan.rows.inputs);
  float sums[ROWS][LANES];
  EACH (r, ROWS)
    EACH (l, LANES) sums[r][l] = 0;
#pragma unroll 1
  for (int y = min((int)first_window(plan.rows, top), own), row = y * STRIDE - before; row < end;
       ++y) {
    if (y < (int)plan.rows.outputs) {
      EACH (k, TAPS) {
        const index_t window = offsets[k] + y * (index_t)plan.small.row;
        const codes_t found = load_codes(codes, window, from);
        const values_t change = load_values(small, window, from);
        const int code = first_codes[k] + min(row, 0) * pitch;
        EACH (r, ROWS)
          EACH (l, LANES) {
            if (found.lane[l] != 0 && found.lane[l] == code + r * pitch)
              sums[r][l] += WIDEN(DTYPE)(change.lane[l]);
          }
      }
    }
    EACH (step, STRIDE) {
      values_t pack;
      EACH (l, LANES) {
        pack.lane[l] = NARROW(DTYPE)(sums[0][l]);
        EACH (r, ROWS - 1) sums[r][l] = sums[r + 1][l];
        sums[ROWS - 1][l] = 0;
      }
      if (row >= top && row < end)
        store_values(large, pixel_at(plan.large, at, row, at.column), to, pack);
      ++row;
    }
  }
}
