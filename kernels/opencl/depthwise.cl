// Each item computes four channels of ROWS pixels, one above the other, so that the rows that
// their windows share are read once. That takes a WINDOW and a vertical STRIDE that are known
// here; with WINDOW 0, ROWS is 1 and any geometry will do.
#include "conv_common.cl"

#if WINDOW
#define TAPS_AT_ONCE WINDOW
#define WIDTH WINDOW
#define HEIGHT WINDOW
#else
#define TAPS_AT_ONCE 1
#define WIDTH (index_t) plan.window_width.value
#define HEIGHT divide(plan.depth, plan.window_width)
#endif
#define INPUT_ROWS ((ROWS - 1) * STRIDE + TAPS_AT_ONCE)

__kernel void depthwise(CONV_PARAMETERS) {
  index_t item = get_global_id(0);
  Position at;
  at.c = 4 * take(&item, plan.column_tiles), at.x = take(&item, plan.y_width);
  at.y = ROWS * take(&item, plan.row_tiles), at.n = item;
  if (at.n >= plan.y.n) return;
  const index_t count = Y_QUADS ? 4 : (index_t)plan.columns - at.c;
  const index_t top = (index_t)plan.down.first + at.y * (index_t)plan.down.stride;
  const index_t left = (index_t)plan.across.first + at.x * (index_t)plan.across.stride;

  value_t sums[ROWS][4];
#pragma unroll
  for (int i = 0; i < 4 * ROWS; ++i) sums[i / 4][i % 4] = 0;
  for (index_t tap_y = 0; tap_y < HEIGHT; tap_y += TAPS_AT_ONCE) {
#if WINDOW == 3
#pragma unroll
#else
#pragma unroll 1
#endif
    for (index_t tap_x = 0; tap_x < WIDTH; ++tap_x) {
      const index_t column = left + tap_x * (index_t)plan.across.dilation;
      value_t inputs[INPUT_ROWS][4];
#pragma unroll
      for (int i = 0; i < INPUT_ROWS; ++i) {
        const index_t row = top + tap_y * (index_t)plan.down.dilation + i;
        const bool inside = (unsigned_index_t)row < (unsigned_index_t)plan.x.h &&
                            (unsigned_index_t)column < (unsigned_index_t)plan.x.w;
        read_x(inputs[i], x + offset_of(plan.x, at.n, row, column, 0) + at.c, inside ? count : 0,
               plan);
      }
#pragma unroll
      for (int k = 0; k < TAPS_AT_ONCE; ++k) {
        value_t weights[4];
        read_w(weights, (tap_y + k) * WIDTH + tap_x, at.c, count, CONV_ARGUMENTS);
#pragma unroll
        for (int i = 0; i < 4 * ROWS; ++i) {
          const int row = i / 4, lane = i % 4;
          sums[row][lane] =
              multiply_add(inputs[row * STRIDE + k][lane], weights[lane], sums[row][lane]);
        }
      }
    }
  }
#pragma unroll
  for (int row = 0; row < ROWS; ++row, ++at.y) {
    if (at.y >= plan.y.h) break;
    store_results(sums[row], addends_at(at, count, CONV_ARGUMENTS), at, count, CONV_ARGUMENTS);
  }
}
