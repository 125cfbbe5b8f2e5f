// A work-group computes ROWS by COLUMNS results, and each of its items keeps ITEM_ROWS by
// ITEM_COLUMNS sums in registers. The depth passes through local memory SLICE values at a time:
// while one slice is multiplied, the next is on its way from global memory.
//
// A small result has too few tiles to keep a device busy. So a work-group may have several TEAMS,
// which share out each slice and add up their sums at the end.
#include "matmul_common.cl"

#define ACROSS (COLUMNS / ITEM_COLUMNS)
#define DOWN (ROWS / ITEM_ROWS)
#define ITEMS (ACROSS * DOWN * TEAMS)
#define STEPS (SLICE / TEAMS)  // of a team in one slice; a multiple of 4

#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define MOST(a, b) ((a) > (b) ? (a) : (b))

// In global memory, the slice of a factor with `side` rows is LINES lines of QUADS adjacent quads.
// The items load it as a grid with LANES of them along a line, which takes several PASSES down the
// lines and several RUNS along them.
#define LINES(side, along_depth) ((along_depth) ? (side) : SLICE)
#define QUADS(side, along_depth) ((along_depth) ? SLICE / 4 : (side) / 4)
#define LANES(side, along_depth) \
  LEAST(QUADS(side, along_depth) & -QUADS(side, along_depth), (along_depth) ? 8 : 32)
#define GRID_LINES(side, along_depth) (ITEMS / LANES(side, along_depth))
#define PASSES(side, along_depth) \
  ((LINES(side, along_depth) - 1) / GRID_LINES(side, along_depth) + 1)
#define RUNS(side, along_depth) (QUADS(side, along_depth) / LANES(side, along_depth))
#define LOADS(side, along_depth) (PASSES(side, along_depth) * RUNS(side, along_depth))

// In local memory, each step of the depth has its `side` values together. A gap after every four
// steps spreads the transposing stores over the banks. These count quads.
#define GAP (8 / LANES(0, 1))
#define STEP_AT(side, step) ((step) * ((side) / 4) + (step) / 4 * GAP)
#define BOTH_SLICES (STEP_AT(ROWS, SLICE) + STEP_AT(COLUMNS, SLICE))

// Where one of an item's loads is in the slice. The last pass may run over its end.
typedef struct {
  int row, step;
  bool exists;
} Spot;

static inline Spot spot_of(uint item, int load, int side, bool along_depth) {
  const uint lanes = LANES(side, along_depth), runs = RUNS(side, along_depth);
  const int top = load / runs * GRID_LINES(side, along_depth), lines = LINES(side, along_depth);
  const int line = item / lanes + top, along = 4 * (item % lanes + load % runs * lanes);
  Spot spot;
  spot.row = along_depth ? line : along, spot.step = along_depth ? along : line;
  spot.exists = top + GRID_LINES(side, along_depth) <= lines || line < lines;
  return spot;
}

// Defines a function that reads an item's part of the slice at `from`, where so many `rows` and so
// much `depth` are left. What is beyond them is zero.
#define DEFINE_FETCH(name, read, dtype, side, along_depth)                                \
  static inline void name(float* to, __global const STORED(dtype) * from, Matrices steps, \
                          index_t rows, index_t depth, uint item) {                       \
    EACH (load, LOADS(side, along_depth)) {                                               \
      const Spot spot = spot_of(item, load, side, along_depth);                           \
      if (along_depth) {                                                                  \
        read(to + 4 * load, from + (spot.row * (index_t)steps.row + spot.step),           \
             spot.exists && spot.row < rows ? depth - spot.step : 0);                     \
      } else {                                                                            \
        read(to + 4 * load, from + (spot.step * (index_t)steps.column + spot.row),        \
             spot.exists && spot.step < depth ? rows - spot.row : 0);                     \
      }                                                                                   \
    }                                                                                     \
  }

#if SWEEPS == 1
DEFINE_FETCH(fetch_x, read_x, X, ROWS, X_ALONG_DEPTH)
#define FETCH_X fetch_x(fetched.x, next_x, plan.x, rows, depth, item)
#else
// Where a value of the patches is, or -1 in the padding.
static inline index_t patch_at(index_t row, index_t output, Patches patches) {
  index_t at = take(&row, patches.channels);
  bool is_inside = true;
  EACH (axis, SWEEPS) {
    const Sweep sweep = patches.sweeps[axis];
    const index_t place = (index_t)sweep.first +
                          take(&output, sweep.outputs) * (index_t)sweep.stride +
                          take(&row, sweep.taps) * (index_t)sweep.dilation;
    is_inside &= (unsigned_index_t)place < (unsigned_index_t)sweep.length;
    at += is_inside ? place * (index_t)sweep.pitch : 0;
  }
  return is_inside ? at + output * (index_t)patches.image : -1;
}

// The slice starts at `row` and `output`.
static inline void fetch_patches(float* to, __global const STORED(X) * x, Patches patches,
                                 index_t row, index_t output, index_t rows, index_t depth,
                                 uint item) {
  EACH (load, LOADS(ROWS, false)) {
    const Spot spot = spot_of(item, load, ROWS, false);
    EACH (i, X_QUADS ? 1 : 4) {
      const index_t at = patch_at(row + spot.row + i, output + spot.step, patches);
      const bool is_read = spot.exists && spot.step < depth && spot.row + i < rows && at >= 0;
      if (X_QUADS) read_x(to + 4 * load, x + at, is_read ? 4 : 0);
      if (!X_QUADS) to[4 * load + i] = is_read ? WIDEN(X)(x[at]) : 0;
    }
  }
}

#define FETCH_X fetch_patches(fetched.x, next_x, plan.patches, row, end - depth, rows, depth, item)
#endif
DEFINE_FETCH(fetch_w, read_w, W, COLUMNS, W_ALONG_DEPTH)

// Puts one load of a slice in local memory.
static inline void stage(__local float4* slice, const float* values, uint item, int load, int side,
                         bool along_depth) {
  const Spot spot = spot_of(item, load, side, along_depth);
  __local float4* step = slice + STEP_AT(side, (uint)spot.step);
  if (spot.exists && along_depth) {
    EACH (k, 4) ((__local float*)step)[k * side + spot.row] = values[k];
  } else if (spot.exists) {
    step[(uint)spot.row / 4] = as_quad(values);
  }
}

// An item's part of both factors' slices, between global and local memory.
typedef struct {
  float x[4 * LOADS(ROWS, X_ALONG_DEPTH)], w[4 * LOADS(COLUMNS, W_ALONG_DEPTH)];
} Fetched;

static inline void stage_both(__local float4* slices, const Fetched* fetched, uint item) {
  EACH (i, LOADS(ROWS, X_ALONG_DEPTH))
    stage(slices, fetched->x + 4 * i, item, i, ROWS, X_ALONG_DEPTH);
  EACH (i, LOADS(COLUMNS, W_ALONG_DEPTH)) {
    stage(slices + STEP_AT(ROWS, SLICE), fetched->w + 4 * i, item, i, COLUMNS, W_ALONG_DEPTH);
  }
}

// What an item multiplies in one step.
typedef struct {
  float x[ITEM_ROWS], w[ITEM_COLUMNS];
} Factors;

static inline void read_step(Factors* to, __local const float4* slices, Seat seat, int step) {
  const int x_at = seat.team * STEP_AT(ROWS, STEPS) + STEP_AT(ROWS, step) + seat.down;
  const int w_at = seat.team * STEP_AT(COLUMNS, STEPS) + STEP_AT(COLUMNS, step) + seat.across;
  EACH (i, ITEM_ROWS / 4) from_quad(to->x + 4 * i, slices[x_at + i * DOWN]);
  EACH (j, ITEM_COLUMNS / 4) {
    from_quad(to->w + 4 * j, slices[STEP_AT(ROWS, SLICE) + w_at + j * ACROSS]);
  }
}

static inline void multiply_step(float* sums, const Factors* factors) {
  EACH (i, ITEM_ROWS) {
    EACH (j, ITEM_COLUMNS) {
      const int at = i * ITEM_COLUMNS + j;
      sums[at] = multiply_add(factors->x[i], factors->w[j], sums[at]);
    }
  }
}

#define BAND_QUADS (DOWN * COLUMNS)  // in the first four rows of every item of a team

__kernel void GROUP_OF(ITEMS) matmul_tiled(MATMUL_PARAMETERS) {
  SHARED float4 shared[MOST(2 * BOTH_SLICES, TEAMS > 1 ? TEAMS * BAND_QUADS : 0)];
  const Share share = share_of(get_group_id(0), plan);
  const index_t row = share.row_tile * ROWS, column = share.column_tile * COLUMNS;
  const index_t rows = (index_t)plan.rows - row, columns = (index_t)plan.columns - column;
  const index_t begin = share.split * (index_t)plan.split_depth;
  const uint item = get_local_id(0);
  Seat seat = seat_of(item, DOWN, ACROSS);
  if (TEAMS == 1) seat.team = 0;

  float sums[ITEM_ROWS * ITEM_COLUMNS];
  EACH (i, ITEM_ROWS * ITEM_COLUMNS) sums[i] = 0;
  index_t depth = min((index_t)plan.split_depth, (index_t)plan.depth - begin);  // that is left
  const index_t end = begin + depth;
  __global const STORED(X)* next_x = x + element_at(plan.x, share.member, row, begin);
  __global const STORED(W)* next_w = w + element_at(plan.w, share.member, column, begin);
  Fetched fetched;
  FETCH_X;
  fetch_w(fetched.w, next_w, plan.w, columns, depth, item);
  stage_both(shared, &fetched, item);
  barrier(CLK_LOCAL_MEM_FENCE);

  // Each step's factors are read during the step before, even where that is in the slice before.
  Factors factors[2];
  read_step(factors, shared, seat, 0);
  for (int side = 0; depth > 0;) {
    depth -= SLICE;
    next_x += SLICE * (X_ALONG_DEPTH ? 1 : (index_t)plan.x.column);
    next_w += SLICE * (W_ALONG_DEPTH ? 1 : (index_t)plan.w.column);
    FETCH_X;
    fetch_w(fetched.w, next_w, plan.w, columns, depth, item);
    EACH (step, STEPS - 1) {
      read_step(factors + (step + 1) % 2, shared + side, seat, step + 1);
      multiply_step(sums, factors + step % 2);
    }
    side = BOTH_SLICES - side;
    stage_both(shared + side, &fetched, item);
    barrier(CLK_LOCAL_MEM_FENCE);
    read_step(factors, shared + side, seat, 0);
    multiply_step(sums, factors + 1);
  }

  EACH (band, ITEM_ROWS / 4) {
    const float* own = sums + 4 * band * ITEM_COLUMNS;
    const index_t top = row + 4 * band * DOWN;
#if TEAMS == 1
    EACH (j, ITEM_COLUMNS / 4) {
      deliver(own + 4 * j, ITEM_COLUMNS, 4, top + 4 * seat.down,
              column + 4 * (seat.across + j * ACROSS), share, MATMUL_ARGUMENTS);
    }
#else
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH (i, 4) {
      EACH (j, ITEM_COLUMNS / 4) {
        const int at = (4 * seat.down + i) * (COLUMNS / 4) + seat.across + j * ACROSS;
        shared[seat.team * BAND_QUADS + at] = as_quad(own + i * ITEM_COLUMNS + 4 * j);
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH (turn, (BAND_QUADS - 1) / ITEMS + 1) {
      const uint at = item + turn * ITEMS;
      if (BAND_QUADS % ITEMS && at >= BAND_QUADS) continue;
      float total[4] = {0, 0, 0, 0};
      EACH (team, TEAMS) {
        const float4 part = shared[team * BAND_QUADS + at];
        total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
      }
      deliver(total, 0, 1, top + at / (COLUMNS / 4), column + at % (COLUMNS / 4) * 4, share,
              MATMUL_ARGUMENTS);
    }
#endif
  }
}
