// The gradient of pad and fill_border, over AXES axes, near both ends of one of them: elsewhere it
// is a crop. An item has one pack of the dense `inner`, which is the sum of all its copies.

#include "lanes.cl"
#include "pad_modes.cl"

DEFINE_LANES(values, STORED(DTYPE))

typedef struct {
  Divisor count;  // of the inner positions that a launch visits, half of them at each end
  long length, before, padded_length, padded_stride;
} PadAxis;

typedef struct {
  long items, mode;
  PadAxis axes[AXES];
} PadAdjointPlan;

// The padded positions that copy one index lie on at most two evenly spaced runs.
typedef struct {
  index_t first, count, mirrored_first, mirrored_count, step;
} Copies;

static inline Copies copies_of(int mode, PadAxis axis, index_t index) {
  const index_t length = axis.length, end = axis.padded_length, before = axis.before;
  const index_t own = before + index, margin = max(before, end - length - before);
  Copies copies = {own, 1, 0, 0, 1};
  if (margin == 0 || (index > margin && index < length - 1 - margin)) return copies;
  if (mode == EDGE || length == 1) {
    copies.first = index == 0 ? 0 : own;
    copies.count = (index == length - 1 ? end : own + 1) - copies.first;
    return copies;
  }
  const index_t period = period_of(mode, length);
  const index_t mirrored = mode == WRAP ? index : (period - index - (mode == SYMMETRIC)) % period;
  copies.step = period;
  copies.first = own % period;
  copies.count = (end - copies.first + period - 1) / period;
  if (mirrored != index) {
    copies.mirrored_first = (before + mirrored) % period;
    copies.mirrored_count = (end - copies.mirrored_first + period - 1) / period;
  }
  return copies;
}

__kernel void pad_adjoint(__global const STORED(DTYPE) * restrict padded,
                          __global STORED(DTYPE) * restrict inner, const PadAdjointPlan plan) {
  if (get_global_id(0) >= plan.items) return;
  const Lanes lanes = {0, 0};
  index_t item = get_global_id(0), terms = 1, to = 0, stride = 1;
  Copies copies[AXES];
  for (int a = AXES - 1; a >= 0; --a) {
    const PadAxis axis = plan.axes[a];
    index_t index = take(&item, axis.count);
    if (2 * index >= (index_t)axis.count.value) index += (index_t)(axis.length - axis.count.value);
    to += index * stride, stride *= (index_t)axis.length;
    copies[a] = copies_of(plan.mode, axis, index);
    terms *= copies[a].count + copies[a].mirrored_count;
  }
  float sums[LANES];
  EACH (l, LANES) sums[l] = 0;
  for (index_t term = 0; term < terms; ++term) {
    index_t rest = term, from = 0;
    for (int a = AXES - 1; a >= 0; --a) {
      const Copies runs = copies[a];
      const index_t i = rest ? take_axis(&rest, runs.count + runs.mirrored_count) : 0;
      const index_t position = i < runs.count ? runs.first + i * runs.step
                                              : runs.mirrored_first + (i - runs.count) * runs.step;
      from += position * (index_t)plan.axes[a].padded_stride;
    }
    const values_t copy = load_values(padded, from, lanes);
    EACH (l, LANES) sums[l] += WIDEN(DTYPE)(copy.lane[l]);
  }
  values_t pack;
  EACH (l, LANES) pack.lane[l] = NARROW(DTYPE)(sums[l]);
  store_values(inner, to, lanes, pack);
}
