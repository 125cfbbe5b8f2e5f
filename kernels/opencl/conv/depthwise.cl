// Each item computes four channels of a patch of ROWS by COLUMNS pixels, so that what their windows
// share is read once. That takes a square WINDOW and a STRIDE that are known here; with WINDOW 0,
// the patch is one pixel and any geometry will do.
//
// The plan's three counts of tiles are those of quads, of patches across and of patches down.
#include "conv_common.cl"

static inline void read_pixel(value_t* to, __global const STORED(X) * x, Position at, index_t count,
                              ConvPlan plan) {
  const bool inside = (unsigned_index_t)at.y < (unsigned_index_t)plan.x.h &&
                      (unsigned_index_t)at.x < (unsigned_index_t)plan.x.w;
  read_x(to, x + (offset_of(plan.x, at.n, at.y, at.x, 0) + at.c), inside ? count : 0, plan);
}

static inline void add_products(value_t* sums, const value_t* inputs, const value_t* weights) {
  EACH (i, 4) sums[i] = multiply_add(inputs[i], weights[i], sums[i]);
}

#if WINDOW
static inline void sum_windows(value_t sums[COLUMNS][ROWS][4], Position corner, index_t count,
                               CONV_PARAMETERS) {
#if ROLLED  // or a compiler may load all columns first, into more registers than there are
#pragma unroll 1
#else
#pragma unroll
#endif
  for (int across = 0; across < (COLUMNS - 1) * STRIDE + WINDOW; ++across) {
    value_t inputs[(ROWS - 1) * STRIDE + WINDOW][4];
    EACH (down, (ROWS - 1) * STRIDE + WINDOW) {
      const Position at = {corner.n, corner.y + down, corner.x + across, corner.c};
      read_pixel(inputs[down], x, at, count, plan);
    }
    EACH (i, COLUMNS * WINDOW) {
      const int column = i / WINDOW, tap_y = i % WINDOW, tap_x = across - column * STRIDE;
      if (tap_x < 0 || tap_x >= WINDOW) continue;
      value_t weights[4];
      read_w(weights, tap_y * WINDOW + tap_x, corner.c, count, CONV_ARGUMENTS);
      EACH (row, ROWS) add_products(sums[column][row], inputs[row * STRIDE + tap_y], weights);
    }
  }
}
#else
static inline void sum_windows(value_t sums[1][1][4], Position corner, index_t count,
                               CONV_PARAMETERS) {
  const index_t z = enter_volume(&corner.n, plan);
#pragma unroll 4
  for (index_t tap = 0; tap < (index_t)plan.depth; ++tap) {
    Position at = corner;
    index_t rest = tap;
    at.x += take(&rest, plan.window_width) * (index_t)plan.across.dilation;
    at.y += take_row(&rest, plan) * (index_t)plan.down.dilation, at.n += rest;
    value_t inputs[4], weights[4];
    read_pixel(inputs, x, at, is_in_volume(z + rest, plan) ? count : 0, plan);
    read_w(weights, tap, corner.c, count, CONV_ARGUMENTS);
    add_products(sums[0][0], inputs, weights);
  }
}
#endif

__kernel void depthwise(CONV_PARAMETERS) {
  index_t item = get_global_id(0);
  Position first;
  first.c = 4 * take(&item, plan.column_tiles), first.x = COLUMNS * take(&item, plan.groups);
  first.y = ROWS * take(&item, plan.row_tiles), first.n = item;
  if (first.n >= (index_t)plan.y.n) return;
  const index_t count = Y_QUADS ? 4 : (index_t)plan.columns - first.c;
  Position corner = first;
  corner.y = (index_t)plan.down.first + first.y * (index_t)plan.down.stride;
  corner.x = (index_t)plan.across.first + first.x * (index_t)plan.across.stride;

  Addends addends = addends_at(first, count, CONV_ARGUMENTS);
  value_t sums[COLUMNS][ROWS][4];
  EACH (i, COLUMNS * ROWS * 4) sums[i / (4 * ROWS)][i / 4 % ROWS][i % 4] = 0;
  sum_windows(sums, corner, count, CONV_ARGUMENTS);
  EACH (i, COLUMNS * ROWS) {
    const Position at = {first.n, first.y + i / COLUMNS, first.x + i % COLUMNS, first.c};
    if (at.y >= (index_t)plan.y.h || at.x >= (index_t)plan.y.w) continue;
    if (i > 0 && HAS_RESIDUAL) read_residual_at(&addends, at, count, CONV_ARGUMENTS);
    store_results(sums[i % COLUMNS][i / COLUMNS], addends, at, count, CONV_ARGUMENTS);
  }
}
