// A work-group computes ROWS pixels by COLUMNS filters, and each of its items keeps ITEM_ROWS by
// ITEM_COLUMNS of those sums in registers. The depth passes through local memory SLICE values at a
// time: while one slice is multiplied, the next is on its way from global memory.
#include "conv_product.cl"

#define ACROSS (COLUMNS / ITEM_COLUMNS)
#define DOWN (ROWS / ITEM_ROWS)
#define ITEMS (ACROSS * DOWN)

// How the items share the loading of a slice, in quads.
#define X_LOADERS (SLICE / 4)  // of one pixel
#define X_LOADS (ROWS * X_LOADERS / ITEMS)
#define W_LOADERS (COLUMNS / 4)  // of one row of weights
#define W_LOADS (SLICE * W_LOADERS / ITEMS)

#define X_PITCH (ROWS / 4 + 1)  // the spare quad spreads the transposing stores over the banks

__kernel void GROUP_OF(ITEMS) conv_tiled(CONV_PARAMETERS) {
  SHARED value4_t x_slices[2][SLICE][X_PITCH];
  SHARED value4_t w_slices[2][SLICE][W_LOADERS];
  const Share share = share_of(get_group_id(0), plan);
  const index_t first_pixel = share.row_tile * ROWS, first_filter = share.column_tile * COLUMNS;
  const uint item = get_local_id(0);

  const int x_depth = item % X_LOADERS * 4, x_row = item / X_LOADERS;
  const int w_quad = item % W_LOADERS, w_depth = item / W_LOADERS;
  const index_t w_count = (index_t)plan.filters - first_filter - 4 * w_quad;
  const index_t w_column = share.group * (index_t)plan.filters + first_filter + 4 * w_quad;
  Place corners[X_LOADS];
  EACH (i, X_LOADS) {
    corners[i] = window_of(first_pixel + x_row + i * (ROWS / X_LOADS), share.group, plan);
  }

  // Neighbouring items form blocks of 8 by 4, which read few different values of local memory.
  const int across = item % 8 + item / 32 % (ACROSS / 8) * 8;
  const int down = item / 8 % 4 + item / 32 / (ACROSS / 8) * 4;
  value_t sums[ITEM_ROWS * ITEM_COLUMNS];
  EACH (i, ITEM_ROWS * ITEM_COLUMNS) sums[i] = 0;

  // The first turn only loads, and the last loads nothing but zeros.
  int side = 0;
  for (index_t depth = share.begin; depth < share.end + SLICE; depth += SLICE, side ^= 1) {
    value_t next_x[X_LOADS][4], next_w[W_LOADS][4];
    const Steps steps = steps_at(depth + x_depth, share.end, plan);
    EACH (i, X_LOADS) gather(next_x[i], x, corners[i], steps, plan);
    EACH (i, W_LOADS) {
      const index_t row = depth + w_depth + i * (SLICE / W_LOADS);
      read_w(next_w[i], row, w_column, row < share.end ? w_count : 0, CONV_ARGUMENTS);
    }

    if (depth > share.begin) {
      EACH (k, SLICE) {
        value_t a[ITEM_ROWS], b[ITEM_COLUMNS];
        EACH (i, ITEM_ROWS / 4) from_quad(a + 4 * i, x_slices[side ^ 1][k][down + i * DOWN]);
        EACH (j, ITEM_COLUMNS / 4) from_quad(b + 4 * j, w_slices[side ^ 1][k][across + j * ACROSS]);
        EACH (i, ITEM_ROWS) {
          EACH (j, ITEM_COLUMNS) {
            sums[i * ITEM_COLUMNS + j] = multiply_add(a[i], b[j], sums[i * ITEM_COLUMNS + j]);
          }
        }
      }
    }

    EACH (i, X_LOADS) {
      EACH (k, 4) {
        ((__local value_t*)x_slices[side][x_depth + k])[x_row + i * (ROWS / X_LOADS)] =
            next_x[i][k];
      }
    }
    EACH (i, W_LOADS) w_slices[side][w_depth + i * (SLICE / W_LOADS)][w_quad] = as_quad(next_w[i]);
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  EACH (i, ITEM_ROWS / 4) {
    EACH (j, ITEM_COLUMNS / 4) {
      deliver(sums + 4 * (i * ITEM_COLUMNS + j), ITEM_COLUMNS, first_pixel + 4 * (down + i * DOWN),
              first_filter + 4 * (across + j * ACROSS), share, CONV_ARGUMENTS);
    }
  }
}
