// pad, fill_border and plain strided copies, over AXES axes.
//
// An item finds its place on all axes but the first once, and takes STEPS evenly spaced positions
// on the first. It may have several PIECES: narrow units that are adjacent in the result, which it
// stores as one word.

#include "pad_modes.cl"

typedef struct {
  Divisor count;  // of the positions that a launch visits
  long length, before, inner_stride, padded_stride;
} PadAxis;

typedef struct {
  long items, mode, inner_offset, padded_offset;
  long ring_axis;  // the one, if any, on which only the margins are visited
  long spacing;    // of an item's positions on the first axis
  Fill fill;
  PadAxis axes[AXES];
} PadPlan;

typedef struct {
  index_t from, to;
  bool is_outside;
} Move;

// The index that a position outside [0, length) copies.
static inline index_t source_of(int mode, index_t position, index_t length) {
  if (mode == EDGE || mode == CONSTANT || length == 1) return position < 0 ? 0 : length - 1;
  const index_t period = period_of(mode, length);
  index_t phase = position + (position < 0 ? period : position >= period ? -period : 0);
  if (phase < 0 || phase >= period) {
    phase %= period;
    phase += phase < 0 ? period : 0;
  }
  return phase < length ? phase : period - phase - (mode == SYMMETRIC);
}

static inline Move along(Move move, PadAxis axis, int mode, bool is_ring, index_t position) {
  const index_t length = axis.length, before = axis.before;
  if (is_ring && position >= before) position += length;
  move.to += position * (index_t)axis.padded_stride;
  position -= before;
  if (position < 0 || position >= length) {
    move.is_outside = true;
    position = source_of(mode, position, length);
  }
  move.from += position * (index_t)axis.inner_stride;
  return move;
}

// For fill_border, both buffers are the same one.
__kernel void pad(__global const unit_t* inner, __global unit_t* padded, const PadPlan plan) {
  if (get_global_id(0) >= plan.items) return;
  const int mode = plan.mode, ring_axis = plan.ring_axis;
  const Move origin = {0, 0, false};
  Move pieces[PIECES];
  index_t first;
  EACH (p, PIECES) {
    first = get_global_id(0) * PIECES + p;
    pieces[p] = origin;
#if AXES < 8  // more would take long to build
#pragma unroll
#else
#pragma unroll 1
#endif
    for (int i = 0; i < AXES - 1; ++i) {
      const PadAxis axis = plan.axes[AXES - 1 - i];
      if (axis.padded_stride == 0) continue;  // a slot that is not used
      pieces[p] = along(pieces[p], axis, mode, ring_axis == AXES - 1 - i, take(&first, axis.count));
    }
  }

  unit_t units[STEPS][PIECES];
  index_t targets[STEPS];
  EACH (k, STEPS) {
    const index_t position = first + k * (index_t)plan.spacing;
    targets[k] = -1;
    if (position >= (index_t)plan.axes[0].count.value) continue;
    const Move step = along(origin, plan.axes[0], mode, ring_axis == 0, position);
    targets[k] = (index_t)plan.padded_offset + step.to + pieces[0].to;
    EACH (p, PIECES) {
      units[k][p] = fill_unit(plan.fill);
      if (mode != CONSTANT || !(step.is_outside || pieces[p].is_outside)) {
        units[k][p] = inner[(index_t)plan.inner_offset + step.from + pieces[p].from];
      }
    }
  }
  EACH (k, STEPS) {
    if (targets[k] < 0) continue;
#if PIECES == 1
    padded[targets[k]] = units[k][0];
#else
    uint word = 0;
    EACH (p, PIECES) word |= (uint)units[k][p] << p * 8 * UNIT_BYTES;
    *(__global uint*)(padded + targets[k]) = word;
#endif
  }
}
