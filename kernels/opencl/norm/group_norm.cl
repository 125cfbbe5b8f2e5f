// Group and instance norm of channels-last images, and with ADJOINT their gradient. Items sum each
// channel over slabs of the pixels; those sums are merged for each channel, and then for each
// group; a last pass applies the result. An operand that the plan says is absent is some other
// buffer.
#include "activation.cl"
#include "lanes.cl"
#include "team.cl"

DEFINE_LANES(floats, float)

typedef struct {
  long samples, channels, members, slab_pixels;
  Divisor packs, pixels, slabs;  // of one sample
  long centres, has_gamma, has_beta, has_residual;
  float epsilon, low, high, factor;
} GroupNormPlan;

// For one channel of some pixels. Sums are of differences from `origin`, which is near the mean.
typedef struct {
  float origin, sum, squares, changes, products;
} Sums;

// What a sample has for each channel. The gradient is SCALE * cotangent + SLOPE * (x - CENTRE) +
// SHIFT.
enum { CENTRE, SCALE, SHIFT, SLOPE, OF_GAMMA, OF_BETA, SAMPLE_ROWS };

// The same sums, of `count` values, about another origin.
static inline Sums move_origin(Sums sums, float count, float origin) {
  const float gap = sums.origin - origin;
  if (gap == 0) return sums;
  sums.squares += gap * (2 * sums.sum + count * gap), sums.sum += count * gap;
  sums.products += gap * sums.changes, sums.origin = origin;
  return sums;
}

// `other` is the residual, or the cotangent. The sums are [samples][channels][slabs].
__kernel void sum_group_slabs(__global const float* x, __global const float* other,
                              __global Sums* restrict sums, const GroupNormPlan plan) {
  const Lanes one = {0, 0};
  index_t sample = get_global_id(0);
  const index_t pack = take(&sample, plan.packs), slab = take(&sample, plan.slabs);
  if (sample >= plan.samples) return;
  const index_t first = slab * (index_t)plan.slab_pixels, packs = plan.packs.value;
  const int count = min((index_t)plan.slab_pixels, (index_t)plan.pixels.value - first);
  const index_t start = (sample * (index_t)plan.pixels.value + first) * packs + pack;
  Sums own[LANES];
  EACH (l, LANES)
    own[l].origin = own[l].sum = own[l].squares = own[l].changes = own[l].products = 0;
#pragma unroll 4
  for (int i = 0; i < count; ++i) {
    floats_t values = load_floats(x, start + i * packs, one), others = values;
    if (ADJOINT || plan.has_residual) others = load_floats(other, start + i * packs, one);
    EACH (l, LANES) {
      if (plan.has_residual) values.lane[l] += others.lane[l];
      if (i == 0 && plan.centres) own[l].origin = values.lane[l];
      const float value = values.lane[l] - own[l].origin;
      own[l].sum += value, own[l].squares = multiply_add(value, value, own[l].squares);
      if (!ADJOINT) continue;
      own[l].changes += others.lane[l];
      own[l].products = multiply_add(others.lane[l], value, own[l].products);
    }
  }
  EACH (l, LANES)
    sums[((sample * packs + pack) * LANES + l) * (index_t)plan.slabs.value + slab] = own[l];
}

static inline float slab_count(index_t slab, GroupNormPlan plan) {
  return min(plan.slab_pixels, plan.pixels.value - slab * plan.slab_pixels);
}

// A team merges one channel's slabs, about their mean.
__kernel void TEAM_KERNEL merge_group_slabs(__global const Sums* slabs,
                                            __global Sums* restrict merged,
                                            const GroupNormPlan plan) {
  TEAM_ROOM(room);
  const index_t teams = plan.samples * plan.channels, count = plan.slabs.value;
  slabs += min(team_number(), teams - 1) * count;
  const float first = slabs[0].origin;
  float pair[2] = {0, 0}, changes[2] = {0, 0};
  for (index_t i = team_member(); i < count; i += TEAM)
    pair[0] += move_origin(slabs[i], slab_count(i, plan), first).sum;
  team_merge(pair, false, room);
  const float origin = plan.centres ? first + pair[0] / plan.pixels.value : 0;
  pair[0] = pair[1] = 0;
  for (index_t i = team_member(); i < count; i += TEAM) {
    const Sums moved = move_origin(slabs[i], slab_count(i, plan), origin);
    pair[0] += moved.sum, pair[1] += moved.squares;
    changes[0] += moved.changes, changes[1] += moved.products;
  }
  team_merge(pair, false, room);
  if (ADJOINT) team_merge(changes, false, room);
  const Sums total = {origin, pair[0], pair[1], changes[0], changes[1]};
  if (team_member() == 0 && team_number() < teams) merged[team_number()] = total;
}

// An item merges its channel's group, and writes that channel of [samples][SAMPLE_ROWS][channels].
__kernel void merge_groups(__global const Sums* merged, __global const float* gamma,
                           __global const float* beta, __global float* restrict vectors,
                           const GroupNormPlan plan) {
  index_t sample = get_global_id(0);
  const index_t channel = take_axis(&sample, plan.channels), channels = plan.channels;
  if (sample >= plan.samples) return;
  const index_t first = channel - channel % (index_t)plan.members, end = first + plan.members;
  const float pixels = plan.pixels.value, count = pixels * plan.members;
  merged += sample * channels;
  float gaps = 0;
  for (index_t c = first; c < end; ++c) gaps += merged[c].origin - merged[first].origin;
  Sums total = {merged[first].origin + gaps / plan.members, 0, 0, 0, 0};
  for (index_t c = first; c < end; ++c) {
    const Sums moved = move_origin(merged[c], pixels, total.origin);
    const float weight = ADJOINT && plan.has_gamma ? gamma[c] : 1;
    total.sum += moved.sum, total.squares += moved.squares;
    total.changes += weight * moved.changes, total.products += weight * moved.products;
  }
  const float excess = plan.centres ? total.sum / count : 0;
  const float variance = total.squares / count - excess * excess;
  const float scale = rsqrt((variance < 0 ? 0 : variance) + plan.epsilon);
  const float factor = plan.has_gamma ? scale * gamma[channel] : scale;
  vectors += sample * SAMPLE_ROWS * channels + channel;
  vectors[CENTRE * channels] = total.origin, vectors[SCALE * channels] = factor;
#if ADJOINT
  const Sums own = move_origin(merged[channel], pixels, total.origin);
  const float slope = (excess * total.changes - total.products) * scale / count * scale * scale;
  vectors[SLOPE * channels] = slope;
  vectors[SHIFT * channels] = -excess * slope - (plan.centres ? scale * total.changes / count : 0);
  vectors[OF_GAMMA * channels] = (own.products - excess * own.changes) * scale;
  vectors[OF_BETA * channels] = own.changes;
#else
  vectors[SHIFT * channels] = (plan.has_beta ? beta[channel] : 0) - excess * factor;
#endif
}

// An item takes one pack of one pixel.
__kernel void apply_groups(__global const float* x, __global const float* other,
                           __global const float* vectors, __global float* restrict result,
                           const GroupNormPlan plan) {
  const Lanes one = {0, 0};
  const index_t at = get_global_id(0), packs = plan.packs.value;
  index_t pixel = at;
  const index_t pack = take(&pixel, plan.packs), sample = divide(pixel, plan.pixels);
  if (sample >= plan.samples) return;
  floats_t values = load_floats(x, at, one), others = values, own[SLOPE + 1];
  if (ADJOINT || plan.has_residual) others = load_floats(other, at, one);
  EACH (row, SLOPE + ADJOINT)
    own[row] = load_floats(vectors, (sample * SAMPLE_ROWS + row) * packs + pack, one);
  EACH (l, LANES) {
    if (plan.has_residual) values.lane[l] += others.lane[l];
    const float value = multiply_add(values.lane[l] - own[CENTRE].lane[l],
                                     own[ADJOINT ? SLOPE : SCALE].lane[l], own[SHIFT].lane[l]);
    values.lane[l] = ADJOINT ? multiply_add(others.lane[l], own[SCALE].lane[l], value)
                             : activate(value, plan.low, plan.high, plan.factor);
  }
  store_floats(result, at, one, values);
}
