// The image-sized halves of batch norm in training, over rows of dense channels. Offsets count
// packs. An operand that the plan says is absent is some other buffer.

#include "lanes.cl"

DEFINE_LANES(floats, float)

typedef struct {
  long items, size;
  Divisor channels;
  long has_optional;  // the residual, or in the adjoint the result that was clamped
  float low, high;
} NormalizePlan;

__kernel void normalize_rows(__global const float* x, __global const float* centres,
                             __global const float* scales, __global const float* shifts,
                             __global const float* residual, __global float* restrict result,
                             const NormalizePlan plan) {
  if (get_global_id(0) >= plan.items) return;
  const Lanes one = {0, 0};
  index_t row = get_global_id(0);
  const index_t channel = take(&row, plan.channels);
  const floats_t centre = load_floats(centres, channel, one);
  const floats_t scale = load_floats(scales, channel, one);
  const floats_t shift = load_floats(shifts, channel, one);
  floats_t values[STEPS], added[STEPS];
  EACH (k, STEPS) {
    const index_t at = min((index_t)(get_global_id(0) + k * plan.items), (index_t)plan.size - 1);
    values[k] = load_floats(x, at, one);
    if (plan.has_optional) added[k] = load_floats(residual, at, one);
  }
  EACH (k, STEPS) {
    EACH (l, LANES) {
      float value = multiply_add(values[k].lane[l] - centre.lane[l], scale.lane[l], shift.lane[l]);
      if (plan.has_optional) value += added[k].lane[l];
      values[k].lane[l] = value <= plan.low ? plan.low : value >= plan.high ? plan.high : value;
    }
    const index_t at = get_global_id(0) + k * plan.items;
    if (at < (index_t)plan.size) store_floats(result, at, one, values[k]);
  }
}

// An item sums its channels over evenly spaced rows. `sums` is [items / channels][2][channels]: the
// scale's gradient, then the shift's.
__kernel void normalize_adjoint(__global const float* x, __global const float* centres,
                                __global const float* result, __global const float* cotangent,
                                __global float* restrict sums, const NormalizePlan plan) {
  if (get_global_id(0) >= plan.items) return;
  const Lanes one = {0, 0};
  index_t row = get_global_id(0);
  const index_t channel = take(&row, plan.channels), channels = plan.channels.value;
  const floats_t centre = load_floats(centres, channel, one);
  floats_t of_scale, of_shift;
  EACH (l, LANES) of_scale.lane[l] = of_shift.lane[l] = 0;
  for (index_t at = get_global_id(0); at < (index_t)plan.size; at += (index_t)plan.items) {
    const floats_t value = load_floats(x, at, one);
    floats_t change = load_floats(cotangent, at, one);
    if (plan.has_optional) {
      const floats_t y = load_floats(result, at, one);
      EACH (l, LANES)
        if (!(y.lane[l] > plan.low && y.lane[l] < plan.high)) change.lane[l] = 0;
    }
    EACH (l, LANES) {
      of_scale.lane[l] =
          multiply_add(change.lane[l], value.lane[l] - centre.lane[l], of_scale.lane[l]);
      of_shift.lane[l] += change.lane[l];
    }
  }
  store_floats(sums, 2 * row * channels + channel, one, of_scale);
  store_floats(sums, (2 * row + 1) * channels + channel, one, of_shift);
}
