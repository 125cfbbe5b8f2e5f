// A separable reduction whose windows fit in ROWS rows of TAPS columns, and never move up. An item
// goes down a band of outputs, and keeps the last ROWS input rows, already reduced, in registers.
//
// With DEPTH 2 it loads two rows at once. With DEPTH 1 it loads each row before it is needed.

#include "reduction.cl"

// An output row has this many words in the table: the input row after the last that it needs, then
// weights for the ROWS rows before that. A weight whose bits are all zero is not a tap.
#define WORDS (ROWS < 4 ? 4 : 8)

typedef struct {
  Reduction reduction;
  AxisTaps columns;
  long input_rows, rows, band_rows, row_words;
} RollingPlan;

typedef struct {
  Lanes lanes;
  index_t offsets[TAPS], row_stride;
  int count, weights[TAPS];
  source_t fetched[DEPTH][TAPS];
  Total rows[ROWS][LANES];
} Window;

static inline void fetch(Window* window, int slot, __global const STORED(SOURCE) * source,
                         int row) {
  EACH (k, TAPS) {
    const index_t at = window->offsets[k] + row * window->row_stride;
    window->fetched[slot][k] = load_source(source, at, window->lanes);
  }
}

// Reduces a fetched row, which takes the place of the oldest.
static inline void roll(Window* window, int slot) {
  EACH (l, LANES) {
    Total across = nothing();
    EACH (k, TAPS) {
      if (REPEATS_ARE_HARMLESS || k == 0 || k < window->count) {
        across = accumulate(across, term_of(window->fetched[slot][k].lane[l]), window->weights[k]);
      }
    }
    EACH (r, ROWS - 1) window->rows[r][l] = window->rows[r + 1][l];
    window->rows[ROWS - 1][l] = across;
  }
}

__kernel UNPACKED_LOADS void separable_rolling(__global const STORED(SOURCE) * source,
                                               __global const int* restrict table,
                                               __global STORED(RESULT) * result,
                                               const RollingPlan plan) {
  if (get_global_id(0) >= plan.reduction.walk.items) return;
  const Strides strides = plan.reduction.source;
  const Place at = first_lane_of(plan.reduction.walk, get_global_id(0));
  const int first = table[(int)plan.columns.first + at.column];
  Window window;
  window.lanes = lanes_of(strides, at, plan.reduction.images);
  window.row_stride = strides.row;
  window.count = table[(int)plan.columns.count + at.column];
  EACH (k, TAPS) {
    const int tap = max(min(k, window.count - 1), 0);
    window.offsets[k] = pixel_at(strides, at, 0, first + tap);
    window.weights[k] = weight_of(table, plan.columns, at.column, tap);
  }
  EACH (r, ROWS)
    EACH (l, LANES) window.rows[r][l] = nothing();

  const int top = at.band * (int)plan.band_rows;
  const int bottom = min(top + (int)plan.band_rows, (int)plan.rows);
  __global const uint* rows = (__global const uint*)table + (index_t)plan.row_words;
  uint coming[WORDS];
  load_words(coming, rows + top * WORDS, WORDS);
  int next = max((int)coming[0] - ROWS, 0);
  if (DEPTH == 1) fetch(&window, 0, source, next);
#pragma unroll 1
  for (int row = top; row < bottom; ++row) {
    uint words[WORDS];
    EACH (i, WORDS) words[i] = coming[i];
    load_words(coming, rows + min(row + 1, bottom - 1) * WORDS, WORDS);
    const int end = words[0];
#if DEPTH == 1
    if (next < end - ROWS) fetch(&window, 0, source, next = end - ROWS);
#pragma unroll 1
    while (next < end) {
      roll(&window, 0);
      ++next;
      fetch(&window, 0, source, min(next, (int)plan.input_rows - 1));
    }
#else
#pragma unroll 1
    for (next = max(next, end - ROWS); next + 2 <= end; next += 2) {
      EACH (slot, 2) fetch(&window, slot, source, next + slot);
      EACH (slot, 2) roll(&window, slot);
    }
    if (next < end) {
      fetch(&window, 0, source, next++);
      roll(&window, 0);
    }
#endif

    Total totals[LANES];
    EACH (l, LANES) totals[l] = nothing();
    EACH (r, ROWS) {
      if (words[1 + r] == 0 || window.count == 0) continue;
      EACH (l, LANES) totals[l] = accumulate(totals[l], window.rows[r][l], words[1 + r]);
    }
    finish(source, result, plan.reduction, at, row, totals);
  }
}
