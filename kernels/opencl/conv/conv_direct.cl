// Each item computes four pixels by COLUMNS filters straight from global memory. This is for
// devices whose local memory is no faster, and for groups too narrow to fill a tile.
#include "conv_product.cl"

__kernel void conv_direct(CONV_PARAMETERS) {
  const Share share = share_of(get_global_id(0), plan);
  if (share.split >= plan.splits) return;
  const index_t pixel = share.row_tile * 4, filter = share.column_tile * COLUMNS;
  const index_t column = share.group * (index_t)plan.filters + filter;
  Place corners[4];
  EACH (i, 4) corners[i] = window_of(pixel + i, share.group, plan);
  value_t sums[4 * COLUMNS];
  EACH (i, 4 * COLUMNS) sums[i] = 0;

  for (index_t depth = share.begin; depth < share.end; depth += 4) {
    const Steps steps = steps_at(depth, share.end, plan);
    value_t a[4][4];
    EACH (i, 4) gather(a[i], x, corners[i], steps, plan);
    EACH (k, 4) {
      const index_t count = X_QUADS || depth + k < share.end ? (index_t)plan.filters - filter : 0;
      value_t b[COLUMNS];
#pragma unroll
      for (int j = 0; j < COLUMNS; j += 4)
        read_w(b + j, depth + k, column + j, count - j, CONV_ARGUMENTS);
      EACH (i, 4 * COLUMNS) sums[i] = multiply_add(a[i / COLUMNS][k], b[i % COLUMNS], sums[i]);
    }
  }
#pragma unroll
  for (int j = 0; j < COLUMNS; j += 4)
    deliver(sums + j, COLUMNS, pixel, filter + j, share, CONV_ARGUMENTS);
}
