// A separable filter whose windows fit in ROWS rows of TAPS columns, and never move up. An item
// goes down a band of outputs, and keeps the last ROWS input rows, already filtered, in registers.

#include "reduction.cl"

// An output row has this many words in the table: the input row after the last that it needs, then
// weights for the ROWS rows before that. A weight whose bits are all zero is not a tap.
#define WORDS (ROWS < 4 ? 4 : 8)

typedef struct {
  Reduction reduction;
  Filter columns;
  long rows, band_rows, row_words;
} RollingPlan;

typedef struct {
  Lanes lanes;
  index_t offsets[TAPS], row_stride;
  int count, weights[TAPS];
  Total rows[ROWS][LANES];
} Window;

// The loads of all `count` rows are in flight together.
static inline void roll(Window* window, __global const STORED(SOURCE) * source, index_t row,
                        const int count) {
  source_t packs[DEPTH][TAPS];
  EACH (d, count)
    EACH (k, TAPS) {
      const index_t at = window->offsets[k] + (row + d) * window->row_stride;
      packs[d][k] = load_source(source, at, window->lanes);
    }
  EACH (d, count)
    EACH (l, LANES) {
      Total across = nothing();
      EACH (k, TAPS) {
        if (REPEATS_ARE_HARMLESS || k == 0 || k < window->count) {
          across = added(across, term_of(packs[d][k].lane[l]), window->weights[k]);
        }
      }
      EACH (r, ROWS - 1) window->rows[r][l] = window->rows[r + 1][l];
      window->rows[ROWS - 1][l] = across;
    }
}

__kernel void filter_rolling(__global const STORED(SOURCE) * source,
                             __global const int* restrict table, __global STORED(RESULT) * result,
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
#pragma unroll 1
  for (int row = top, next = 0; row < bottom; ++row) {
    uint words[WORDS];
    load_words(words, (__global const uint*)table + (index_t)plan.row_words + row * WORDS, WORDS);
    const int end = words[0];
    next = max(next, end - ROWS);
#pragma unroll 1
    for (; next + DEPTH <= end; next += DEPTH) roll(&window, source, next, DEPTH);
    if (DEPTH > 1 && next < end) roll(&window, source, next++, 1);

    Total totals[LANES];
    EACH (l, LANES) totals[l] = nothing();
    EACH (r, ROWS) {
      if (words[1 + r] == 0 || window.count == 0) continue;
      EACH (l, LANES) totals[l] = added(totals[l], window.rows[r][l], words[1 + r]);
    }
    finish(source, result, plan.reduction, at, row, totals);
  }
}
