// What the kernels of y = activation(x @ w + bias + residual) share: the plan, and the epilogue.
//
// X, W, BIAS, RESIDUAL and Y name the dtypes. X_ALONG_DEPTH says that x's adjacent values run along
// the depth, and X_QUADS that four of them can be read at once; w has the same. Y_QUADS says that
// of the bias, the residual and the result.
#include "activation.cl"
#include "matrices.cl"

// One spatial axis of a convolution. Output `o` meets, with tap `t`, the input at
// `first + o * stride + t * dilation`, if that is below `length`. Inputs are `pitch` values apart.
typedef struct {
  Divisor outputs, taps;
  long first, stride, dilation, length, pitch;
} Sweep;

// With more than one SWEEPS, x is the patches of a batch of images or volumes: a row is a channel
// of a tap, and a step of the depth is an output. Its product is the gradient of the weights.
typedef struct {
  Sweep sweeps[SWEEPS];  // fastest first
  Divisor channels;
  long image;
} Patches;

// The rows of `w` are the result's columns, so that both factors have the depth as their columns.
typedef struct {
  Batch batch;
  Matrices x, w, residual, y;
  long rows, columns, depth, members;
  // With several splits, each sums a part of the depth into `partial`. They are numbered before the
  // tiles or after them, so one of `near_splits` and `far_splits` is 1.
  Divisor near_splits, column_tiles, row_tiles, far_splits;
  long splits, split_depth, has_bias, has_residual;
  Patches patches;
  float low, high, factor;  // the activation's
} MatmulPlan;

// Every kernel takes these. One that the plan says is absent is some other buffer.
#define MATMUL_PARAMETERS                                                             \
  __global const STORED(X)*restrict x, __global const STORED(W)*restrict w,           \
      __global const STORED(BIAS) * bias, __global const STORED(RESIDUAL) * residual, \
      __global float4 *partial, __global STORED(Y) * y, const MatmulPlan plan
#define MATMUL_ARGUMENTS x, w, bias, residual, partial, y, plan

DEFINE_READ(read_x, X, X_QUADS)
DEFINE_READ(read_w, W, W_QUADS)
DEFINE_READ(read_bias, BIAS, Y_QUADS)
DEFINE_READ(read_residual, RESIDUAL, Y_QUADS)
DEFINE_WRITE(write_y, Y, Y_QUADS)

// Which part of the products an item or a work-group has.
typedef struct {
  index_t column_tile, row_tile, split, number;  // the member's number in the whole batch
  Member member;
} Share;

static inline Share share_of(index_t number, MatmulPlan plan) {
  Share share;
  share.split = take(&number, plan.near_splits);
  share.column_tile = take(&number, plan.column_tiles);
  share.row_tile = take(&number, plan.row_tiles);
  share.split += take(&number, plan.far_splits);
  share.number = number;
  share.member = take_member(&number, plan.batch);
  return share;
}

static inline index_t partial_at(Share share, index_t split, index_t row, index_t column,
                                 MatmulPlan plan) {
  const index_t matrix = share.number * (index_t)plan.splits + split;
  return (matrix * (index_t)plan.rows + row) * (((index_t)plan.columns + 3) >> 2) + (column >> 2);
}

// Stores a quad in each of `count` rows, four at most. Their sums are `pitch` apart.
static inline void store_results(const float* sums, int pitch, int count, index_t row,
                                 index_t column, Share share, MATMUL_PARAMETERS) {
  const index_t columns = (index_t)plan.columns - column;
  float biases[4], residuals[4][4];
  read_bias(biases, bias + column, plan.has_bias ? columns : 0);
  EACH (i, count) {
    const bool is_read = plan.has_residual && row + i < (index_t)plan.rows;
    const index_t at = element_at(plan.residual, share.member, row + i, 0) + column;
    read_residual(residuals[i], residual + at, is_read ? columns : 0);
  }
  EACH (i, count) {
    STORED(Y) results[4];
    EACH (j, 4) {
      const float total = sums[i * pitch + j] + biases[j] + residuals[i][j];
      results[j] = NARROW(Y)(activate(total, plan.low, plan.high, plan.factor));
    }
    if (row + i < (index_t)plan.rows && columns > 0) {
      write_y(y + (element_at(plan.y, share.member, row + i, 0) + column), results, columns);
    }
  }
}

// The same, for sums that may be those of one split.
static inline void deliver(const float* sums, int pitch, int count, index_t row, index_t column,
                           Share share, MATMUL_PARAMETERS) {
#if SPLIT
  EACH (i, count) {
    if (row + i < (index_t)plan.rows && column < (index_t)plan.columns) {
      partial[partial_at(share, share.split, row + i, column, plan)] = as_quad(sums + i * pitch);
    }
  }
#else
  store_results(sums, pitch, count, row, column, share, MATMUL_ARGUMENTS);
#endif
}

#if SPLIT
// Here a tile is one quad of one row.
__kernel void add_matmul_splits(MATMUL_PARAMETERS) {
  const Share share = share_of(get_global_id(0), plan);
  if (share.number >= plan.members) return;
  const index_t row = share.row_tile, column = 4 * share.column_tile;
  float sums[4] = {0, 0, 0, 0};
#pragma unroll 4
  for (index_t split = 0; split < (index_t)plan.splits; ++split) {
    const float4 part = partial[partial_at(share, split, row, column, plan)];
    sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
  }
  store_results(sums, 0, 1, row, column, share, MATMUL_ARGUMENTS);
}
#endif
