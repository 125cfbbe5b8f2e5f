// Each item computes ROWS by COLUMNS sums straight from global memory. This is for few rows, for
// small matrices, and for devices whose local memory is no faster. Splits take turns along the
// depth, a quad each.
#include "matmul_common.cl"

// Defines a function that reads four steps of the depth for four rows, as `block[4 * row + step]`.
#define DEFINE_BLOCK(name, read, dtype, along_depth)                                         \
  static inline void name(float* block, __global const STORED(dtype) * from, Matrices steps, \
                          index_t rows, index_t depth) {                                     \
    EACH (line, 4) {                                                                         \
      float quad[4];                                                                         \
      if (along_depth) {                                                                     \
        read(quad, from + line * (index_t)steps.row, line < rows ? depth : 0);               \
      } else {                                                                               \
        read(quad, from + line * (index_t)steps.column, line < depth ? rows : 0);            \
      }                                                                                      \
      EACH (i, 4) block[along_depth ? 4 * line + i : 4 * i + line] = quad[i];                \
    }                                                                                        \
  }

DEFINE_BLOCK(read_x_block, read_x, X, X_ALONG_DEPTH)
DEFINE_BLOCK(read_w_block, read_w, W, W_ALONG_DEPTH)

__kernel void matmul_direct(MATMUL_PARAMETERS) {
  const Share share = share_of(get_global_id(0), plan);
  if (share.number >= plan.members) return;
  const index_t row = share.row_tile * ROWS, column = share.column_tile * COLUMNS;
  float sums[ROWS * COLUMNS];
  EACH (i, ROWS * COLUMNS) sums[i] = 0;

  for (index_t at = 4 * share.split; at < (index_t)plan.depth; at += 4 * (index_t)plan.splits) {
    const index_t depth = (index_t)plan.depth - at;
    float a[16], b[4 * COLUMNS];
    read_x_block(a, x + element_at(plan.x, share.member, row, at), plan.x,
                 min((index_t)plan.rows - row, (index_t)ROWS), depth);
    EACH (j, COLUMNS / 4) {
      read_w_block(b + 16 * j, w + element_at(plan.w, share.member, column + 4 * j, at), plan.w,
                   (index_t)plan.columns - column - 4 * j, depth);
    }
    EACH (k, 4) {
      EACH (i, ROWS * COLUMNS) {
        sums[i] = multiply_add(a[i / COLUMNS * 4 + k], b[i % COLUMNS * 4 + k], sums[i]);
      }
    }
  }
  EACH (j, COLUMNS / 4) {
    deliver(sums + 4 * j, COLUMNS, ROWS, row, column + 4 * j, share, MATMUL_ARGUMENTS);
  }
}
