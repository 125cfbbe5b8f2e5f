// pad, fill_border and the gradient of both, over AXES axes.

enum { CONSTANT, REFLECT, SYMMETRIC, EDGE, WRAP };

typedef struct {
  long length, before, inner_stride, padded_stride;
  long count, gap_start, gap;  // the padded positions to visit: `count`, jumping over a gap
} PadAxis;

typedef struct {
  long items, mode, inner_offset, padded_offset;
  Fill fill;
  PadAxis axes[AXES];
} PadPlan;

static inline index_t period_of(long mode, index_t length) {
  return mode == WRAP ? length : mode == REFLECT ? 2 * length - 2 : 2 * length;
}

// The index that a position outside [0, length) copies.
static inline index_t source_of(long mode, index_t position, index_t length) {
  if (mode == EDGE || mode == CONSTANT || length == 1) return position < 0 ? 0 : length - 1;
  const index_t period = period_of(mode, length);
  index_t phase = position % period;
  phase += phase < 0 ? period : 0;
  return phase < length ? phase : period - phase - (mode == SYMMETRIC);
}

// For fill_border, both buffers are the same one.
__kernel void pad(__global const unit_t* inner, __global unit_t* padded, const PadPlan plan) {
  if (get_global_id(0) >= plan.items) return;
  index_t item = get_global_id(0), from = plan.inner_offset, to = plan.padded_offset;
  bool outside = false;
#pragma unroll
  for (int a = AXES - 1; a >= 0; --a) {
    const PadAxis axis = plan.axes[a];
    index_t position = axis.count == 1 ? 0 : take_axis(&item, axis.count);
    position += position >= axis.gap_start ? (index_t)axis.gap : 0;
    to += position * (index_t)axis.padded_stride;
    position -= (index_t)axis.before;
    if (position < 0 || position >= axis.length) {
      outside = true;
      position = source_of(plan.mode, position, axis.length);
    }
    from += position * (index_t)axis.inner_stride;
  }
  padded[to] = outside && plan.mode == CONSTANT ? fill_unit(plan.fill) : inner[from];
}

// The padded positions that copy one index lie on at most two evenly spaced runs.
typedef struct {
  index_t first[2], count[2], step;
} Copies;

static inline Copies copies_of(long mode, PadAxis axis, index_t index) {
  const index_t length = axis.length, own = axis.before + index, end = axis.count;
  Copies copies = {{own, 0}, {1, 0}, 1};
  if (mode == CONSTANT || end == length) return copies;
  if (mode == EDGE || length == 1) {
    copies.first[0] = index == 0 ? 0 : own;
    copies.count[0] = (index == length - 1 ? end : own + 1) - copies.first[0];
    return copies;
  }
  const index_t period = period_of(mode, length);
  const index_t mirrored = mode == WRAP ? index : (period - index - (mode == SYMMETRIC)) % period;
  copies.step = period;
  for (int run = 0; run < (mirrored == index ? 1 : 2); ++run) {
    copies.first[run] = ((index_t)axis.before + (run ? mirrored : index)) % period;
    copies.count[run] = (end - copies.first[run] + period - 1) / period;
  }
  return copies;
}

// One item for each element of the dense `inner`, which is the sum of all its copies.
__kernel void pad_adjoint(__global const float* padded, __global float* inner, const PadPlan plan) {
  if (get_global_id(0) >= plan.items) return;
  index_t item = get_global_id(0), terms = 1;
  Copies copies[AXES];
#pragma unroll
  for (int a = AXES - 1; a >= 0; --a) {
    copies[a] = copies_of(plan.mode, plan.axes[a], take_axis(&item, plan.axes[a].length));
    terms *= copies[a].count[0] + copies[a].count[1];
  }
  float sum = 0;
  for (index_t term = 0; term < terms; ++term) {
    index_t rest = term, from = plan.padded_offset;
#pragma unroll
    for (int a = AXES - 1; a >= 0; --a) {
      const index_t i = rest ? take_axis(&rest, copies[a].count[0] + copies[a].count[1]) : 0;
      const index_t beyond = i - copies[a].count[0];
      const index_t position = beyond < 0 ? copies[a].first[0] + i * copies[a].step
                                          : copies[a].first[1] + beyond * copies[a].step;
      from += position * (index_t)plan.axes[a].padded_stride;
    }
    sum += padded[from];
  }
  inner[get_global_id(0)] = sum;
}
