// What the convolution kernels share: the plan, reading operands four values at a time, and the
// epilogue that turns sums into results.
//
// X, W, BIAS, RESIDUAL and Y name the operands' dtypes. X_QUADS says that four channels of the
// input can be read at once, and Y_QUADS says the same of everything that is indexed by filter.
// With QUANTIZED, all bytes are read as unsigned and sums are exact. With VOLUMES, the `n` of each
// Image counts planes, and the window has a depth.
#include "quads.cl"
#if !QUANTIZED
#include "activation.cl"
#endif

#ifndef HAS_RESIDUAL
#define HAS_RESIDUAL plan.has_residual
#endif

// A stored byte stands for (byte ^ flip) - zero.
typedef struct {
  long flip, zero;
} Encoding;

enum { SUMS, REAL, ROUNDED, FIXED_POINT };  // OutputStage.kind

typedef struct {
  long first, stride, dilation;  // the input that the first output's first tap meets, and steps
} Walk;

// Weights are a dense matrix: a row for each tap and channel, a column for each group and filter.
typedef struct {
  Image x, y, residual;
  Walk deep, down, across;
  Divisor y_width, y_height, y_depth, channels, window_width, window_height;
  long x_planes, y_planes, plane_step;      // in a volume; the last is between the outputs' planes
  long pixels, depth, filters, columns;     // `filters` and `channels` are those of one group
  Divisor column_tiles, groups, row_tiles;  // how many there are, fastest first
  long splits, split_depth;  // with several splits, each sums a part of the depth into `partial`
  long has_bias, has_residual, stage, zero_point;
  Encoding x_encoding, w_encoding, residual_encoding;
  float low, high, factor;  // the range of the results, and the activation's or residual's factor
} ConvPlan;

// For each column of a quantized layer.
typedef struct {
  int w_zero, multiplier, shift;
  float scale;
} Column;

// Every kernel takes these. One that the plan says is absent is some other buffer.
#define CONV_PARAMETERS                                                                  \
  __global const STORED(X) * x, __global const STORED(W)*restrict w,                     \
      __global const STORED(BIAS) * bias, __global const STORED(RESIDUAL) * residual,    \
      __global const Column *columns, __global value_t *partial, __global STORED(Y) * y, \
      const ConvPlan plan
#define CONV_ARGUMENTS x, w, bias, residual, columns, partial, y, plan

DEFINE_READ(read_stored_x, X, X_QUADS)
DEFINE_READ(read_stored_w, W, Y_QUADS)
DEFINE_READ(read_bias, BIAS, Y_QUADS)
DEFINE_READ(read_residual, RESIDUAL, Y_QUADS)
DEFINE_WRITE(write_y, Y, Y_QUADS)

static inline value_t decode(value_t stored, Encoding encoding) {
#if QUANTIZED
  return (stored ^ (int)encoding.flip) - (int)encoding.zero;
#else
  return stored;
#endif
}

// Padding is a real zero.
static inline void read_x(value_t* to, __global const STORED(X) * from, index_t count,
                          ConvPlan plan) {
  read_stored_x(to, from, count);
#if QUANTIZED
  EACH (i, 4) to[i] = count > 0 ? decode(to[i], plan.x_encoding) : 0;
#endif
}

// Four weights of one row. What a quantized layer reads past the end meets only zeros of x.
static inline void read_w(value_t* to, index_t row, index_t column, index_t count,
                          CONV_PARAMETERS) {
  read_stored_w(to, w + row * (index_t)plan.columns + column, count);
#if QUANTIZED
  EACH (i, 4) {
    to[i] = decode(to[i], plan.w_encoding);
    if (plan.w_encoding.zero == 0 && i < count) to[i] -= columns[column + i].w_zero;
  }
#endif
}

// The plane of the result that holds one of the launch's images.
static inline index_t output_plane(index_t image, ConvPlan plan) {
#if VOLUMES
  const index_t z = take(&image, plan.y_depth);
  return image * (index_t)plan.y_planes + z * (index_t)plan.plane_step;
#else
  return image;
#endif
}

// Turns an image into the input plane that its window starts on, and gives that plane's depth.
static inline index_t enter_volume(index_t* image, ConvPlan plan) {
#if VOLUMES
  const index_t z =
      (index_t)plan.deep.first + take(image, plan.y_depth) * (index_t)plan.deep.stride;
  *image = *image * (index_t)plan.x_planes + z;
  return z;
#else
  return 0;
#endif
}

// Takes the row off a tap's number, and leaves its step along the depth.
static inline index_t take_row(index_t* tap, ConvPlan plan) {
  const index_t row = VOLUMES ? take(tap, plan.window_height) : *tap;
  *tap = VOLUMES ? *tap * (index_t)plan.deep.dilation : 0;
  return row;
}

static inline bool is_in_volume(index_t z, ConvPlan plan) {
  return !VOLUMES || (unsigned_index_t)z < (unsigned_index_t)plan.x_planes;
}

static inline Position pixel_at(index_t pixel, ConvPlan plan) {
  Position at;
  at.x = take(&pixel, plan.y_width), at.y = take(&pixel, plan.y_height), at.n = pixel, at.c = 0;
  return at;
}

#if QUANTIZED
// ACL's two roundings of sum * scale.
static inline int fixed_point(int sum, Column column) {
  const int shifted = (uint)sum << max(-column.shift, 0), right = max(column.shift, 0);
  const long scaled = ((long)shifted * column.multiplier + (1 << 30)) >> 31;
  const long size = ((scaled < 0 ? -scaled : scaled) + (1L << right >> 1)) >> right;
  return scaled < 0 ? -size : size;
}

// A float32 result is returned as its bits.
static inline STORED(Y)
    apply_epilogue(int sum, int bias, int residual, Column column, ConvPlan plan) {
  sum = (uint)sum + (uint)bias;
  if (plan.stage == SUMS) return sum;
  float real =
      plan.stage == FIXED_POINT ? fixed_point(sum, column) : fmin(sum * column.scale, FLT_MAX);
  if (HAS_RESIDUAL) real += fmin(decode(residual, plan.residual_encoding) * plan.factor, FLT_MAX);
  real = fmin(fmax(real, plan.low), plan.high);
  return plan.stage == REAL ? as_int(real) : (int)rint(real) + (int)plan.zero_point;
}
#endif

// What is added to four sums. Reading it apart from `store_results` lets the loads start early.
typedef struct {
  value_t bias[4], residual[4];
} Addends;

static inline void read_residual_at(Addends* addends, Position at, index_t count, CONV_PARAMETERS) {
  const index_t offset = offset_of(plan.residual, output_plane(at.n, plan), at.y, at.x, 0) + at.c;
  read_residual(addends->residual, residual + offset, HAS_RESIDUAL ? count : 0);
}

static inline Addends addends_at(Position at, index_t count, CONV_PARAMETERS) {
  Addends addends;
  read_bias(addends.bias, bias + at.c, plan.has_bias ? count : 0);
  read_residual_at(&addends, at, count, CONV_ARGUMENTS);
  return addends;
}

static inline void store_results(const value_t* sums, Addends addends, Position at, index_t count,
                                 CONV_PARAMETERS) {
  if (count <= 0) return;
  STORED(Y) results[4];
  EACH (i, 4) {
#if QUANTIZED
    results[i] = apply_epilogue(sums[i], addends.bias[i], addends.residual[i],
                                columns[at.c + (i < count ? i : 0)], plan);
#else
    const float sum = sums[i] + addends.bias[i];
    const float total = HAS_RESIDUAL ? sum + addends.residual[i] : sum;
    results[i] = NARROW(Y)(activate(total, plan.low, plan.high, plan.factor));
#endif
  }
  write_y(y + offset_of(plan.y, output_plane(at.n, plan), at.y, at.x, 0) + at.c, results, count);
}
