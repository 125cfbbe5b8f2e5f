// The derivatives of max pooling, given a CODE for each window that says where its first maximum
// is: `1 + row * pitch + column` from the window's first pixel inside the image, or zero if it has
// none.

#include "image_lanes.cl"

DEFINE_LANES(values, STORED(DTYPE))
DEFINE_LANES(codes, STORED(CODE))

typedef struct {
  long inputs, outputs, window, before;
  Divisor stride;
} Sweep;

typedef struct {
  Walk walk;
  long images;
  Strides large, small;  // the codes are laid out like the pooled values
  Sweep rows, columns;
  Divisor pitch;
} DerivativePlan;

static inline index_t first_input(Sweep sweep, index_t output) {
  return max(output * (index_t)sweep.stride.value - (index_t)sweep.before, (index_t)0);
}

// The windows that hold an input are those from `first_window` to `last_window`.
static inline index_t first_window(Sweep sweep, index_t input) {
  const index_t past = input + (index_t)sweep.before - (index_t)sweep.window;
  return past < 0 ? 0 : divide(past, sweep.stride) + 1;
}

static inline index_t last_window(Sweep sweep, index_t input) {
  return min(divide(input + (index_t)sweep.before, sweep.stride), (index_t)sweep.outputs - 1);
}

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

// An item has ROWS inputs, and visits the windows that hold any of them, two columns at a time.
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
            if (found[k].lane[l] == code + r * pitch)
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
