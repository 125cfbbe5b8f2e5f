// Layer and RMS norm. A team takes a dense row, which it reads again from the cache for each pass.
// Offsets count packs. An operand that the plan says is absent is some other buffer.
#include "activation.cl"
#include "lanes.cl"
#include "team.cl"

DEFINE_LANES(floats, float)

typedef struct {
  long rows, length;
  Divisor groups;  // so many rows in turn have their own gamma and beta
  long centres, has_gamma, has_beta, has_residual;
  long runs;  // of the gradients of gamma and beta: see `sum_columns`
  float epsilon, low, high, factor;
} RowNormPlan;

// The mean is `centre + excess`: the second is what rounding lost from the first.
typedef struct {
  float centre, excess, scale;
} Moments;

static inline float standardize(float x, Moments moments) {
  return (x - moments.centre - moments.excess) * moments.scale;
}

static inline floats_t read_pack(__global const float* from, index_t at, bool exists, float fill) {
  const Lanes one = {0, 0};
  floats_t pack;
  EACH (l, LANES) pack.lane[l] = fill;
  if (exists) pack = load_floats(from, at, one);
  return pack;
}

static inline floats_t read_input(__global const float* x, __global const float* residual,
                                  index_t at, RowNormPlan plan) {
  floats_t pack = read_pack(x, at, true, 0);
  const floats_t added = read_pack(residual, at, plan.has_residual, -0.0f);
  EACH (l, LANES) pack.lane[l] += added.lane[l];
  return pack;
}

#define EACH_PACK(i) for (index_t i = team_member(); i < (index_t)plan.length; i += TEAM)

static inline Moments find_moments(__global const float* x, __global const float* residual,
                                   index_t start, RowNormPlan plan, __local float* room) {
  const float count = plan.length * LANES;
  float pair[2] = {0, 0};
  if (plan.centres) {
    EACH_PACK (i) {
      const floats_t pack = read_input(x, residual, start + i, plan);
      EACH (l, LANES) pair[0] += pack.lane[l];
    }
  }
  team_merge(pair, false, room);
  Moments moments;
  moments.centre = pair[0] / count;
  LongSum squares = {0, 0};
  pair[0] = 0;
  EACH_PACK (i) {
    const floats_t pack = read_input(x, residual, start + i, plan);
    float term = 0;
    EACH (l, LANES) {
      const float value = pack.lane[l] - moments.centre;
      pair[0] += value, term = multiply_add(value, value, term);
    }
    add_term(&squares, term);
  }
  pair[1] = squares.total;
  team_merge(pair, false, room);
  moments.excess = plan.centres ? pair[0] / count : 0;
  const float variance = pair[1] / count - moments.excess * moments.excess;
  moments.scale = rsqrt((variance < 0 ? 0 : variance) + plan.epsilon);
  return moments;
}

// The teams that fill the last work-group repeat the last row, and store nothing.
static inline index_t own_row(RowNormPlan plan) {
  return min(team_number(), (index_t)plan.rows - 1);
}

static inline index_t first_channel(index_t row, RowNormPlan plan) {
  return take(&row, plan.groups) * (index_t)plan.length;
}

__kernel void TEAM_KERNEL row_norm(__global const float* x, __global const float* gamma,
                                   __global const float* beta, __global const float* residual,
                                   __global float* restrict result, const RowNormPlan plan) {
  TEAM_ROOM(room);
  const Lanes one = {0, 0};
  const index_t start = own_row(plan) * (index_t)plan.length,
                first = first_channel(own_row(plan), plan);
  const Moments moments = find_moments(x, residual, start, plan, room);
  if (team_number() >= plan.rows) return;
  EACH_PACK (i) {
    floats_t pack = read_input(x, residual, start + i, plan);
    const floats_t scale = read_pack(gamma, first + i, plan.has_gamma, 1);
    const floats_t shift = read_pack(beta, first + i, plan.has_beta, -0.0f);
    EACH (l, LANES) {
      const float value = standardize(pack.lane[l], moments);
      pack.lane[l] = activate(multiply_add(value, scale.lane[l], shift.lane[l]), plan.low,
                              plan.high, plan.factor);
    }
    store_floats(result, start + i, one, pack);
  }
}

// Also keeps each row's moments, for `sum_columns`.
__kernel void TEAM_KERNEL row_norm_adjoint(__global const float* x, __global const float* gamma,
                                           __global const float* cotangent,
                                           __global float* restrict gradient,
                                           __global Moments* restrict kept,
                                           const RowNormPlan plan) {
  TEAM_ROOM(room);
  const Lanes one = {0, 0};
  const index_t start = own_row(plan) * (index_t)plan.length,
                first = first_channel(own_row(plan), plan);
  const Moments moments = find_moments(x, x, start, plan, room);
  float pair[2] = {0, 0};
  EACH_PACK (i) {
    const floats_t pack = read_pack(x, start + i, true, 0),
                   changes = read_pack(cotangent, start + i, true, 0),
                   scale = read_pack(gamma, first + i, plan.has_gamma, 1);
    EACH (l, LANES) {
      const float change = changes.lane[l] * scale.lane[l];
      pair[0] += change;
      pair[1] = multiply_add(change, standardize(pack.lane[l], moments), pair[1]);
    }
  }
  team_merge(pair, false, room);
  if (team_number() >= plan.rows) return;
  const float count = plan.length * LANES, mean = plan.centres ? pair[0] / count : 0,
              slope = pair[1] / count;
  if (team_member() == 0) kept[team_number()] = moments;
  EACH_PACK (i) {
    floats_t pack = read_pack(x, start + i, true, 0);
    const floats_t changes = read_pack(cotangent, start + i, true, 0),
                   scale = read_pack(gamma, first + i, plan.has_gamma, 1);
    EACH (l, LANES) {
      const float change = changes.lane[l] * scale.lane[l] - mean;
      pack.lane[l] = (change - standardize(pack.lane[l], moments) * slope) * moments.scale;
    }
    store_floats(gradient, start + i, one, pack);
  }
}

// An item sums a pack of channels over every `runs`-th sample. `sums` is [runs][2][channels]: the
// gradient of gamma, then that of beta.
__kernel void sum_columns(__global const float* x, __global const float* cotangent,
                          __global const Moments* kept, __global float* restrict sums,
                          const RowNormPlan plan) {
  const Lanes one = {0, 0};
  index_t first = get_global_id(0);
  const index_t i = take_axis(&first, plan.length), step = plan.runs * plan.groups.value;
  if (first >= step) return;
  floats_t of_gamma = read_pack(x, 0, false, 0), of_beta = of_gamma;
#pragma unroll 4
  for (index_t row = first; row < (index_t)plan.rows; row += step) {
    const Moments moments = kept[row];
    const floats_t pack = read_pack(x, row * (index_t)plan.length + i, true, 0),
                   changes = read_pack(cotangent, row * (index_t)plan.length + i, true, 0);
    EACH (l, LANES) {
      of_gamma.lane[l] =
          multiply_add(changes.lane[l], standardize(pack.lane[l], moments), of_gamma.lane[l]);
      of_beta.lane[l] += changes.lane[l];
    }
  }
  const index_t channels = plan.groups.value * plan.length;
  const index_t at = 2 * divide(first, plan.groups) * channels + first_channel(first, plan) + i;
  store_floats(sums, at, one, of_gamma);
  store_floats(sums, at + channels, one, of_beta);
}
