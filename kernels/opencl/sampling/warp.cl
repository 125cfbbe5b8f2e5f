// grid_sample and crop_and_resize; ops/sampling/warp.py defines them. An item places one sample,
// and does some of its channels. With IS_ADJOINT it adds the sample to its pixels instead.
#include "atomic_sums.cl"

enum { ZEROS, BORDER, REFLECTION };

typedef struct {
  long length, gives_slope;
  float scale, shift, per_period;
} Axis;

typedef struct {
  Image images, samples;
  Axis rows, columns;
  Divisor lanes, w, h, blocks;
  long padding, is_nearest, is_crop;
  float fill;
} WarpPlan;

// The two pixels that a sample reads along one axis.
typedef struct {
  int first;
  bool exists[2];
  float weights[2];
} Taps;

static inline Taps place(WarpPlan plan, Axis axis, float at) {
  const float last = axis.length - 1;
  float slope = axis.scale;
  if (!plan.is_crop) at = (at + 1) * axis.scale + axis.shift;
  if (plan.padding == REFLECTION && axis.scale != 0) {
    const float distance = fabs(at - axis.shift), period = 4 * axis.scale;
    const float rest = distance - floor(distance * axis.per_period) * period;
    if ((at < axis.shift) != (rest > period / 2)) slope = -slope;
    at = isnan(rest) ? rest : fmin(fabs(rest), fabs(period - rest)) + axis.shift;
  }
  if (plan.padding != ZEROS) {
    if (!(at > 0 && at < last)) slope = 0;
    at = at < 0 ? 0 : at > last ? last : at;
  }
  if (!(at > -2 && at < last + 2)) at = -2;
  const float first = plan.is_nearest ? rint(at) : floor(at), past = at - first;
  Taps taps;
  taps.first = (int)first;
  taps.exists[0] = first >= 0 && first <= last;
  taps.exists[1] = first >= -1 && first < last && !plan.is_nearest;
  taps.weights[0] = plan.is_nearest ? 1 : axis.gives_slope ? -slope : 1 - past;
  taps.weights[1] = axis.gives_slope ? slope : past;
  return taps;
}

__kernel void warp(__global const STORED(DTYPE) * source, __global const float* places,
                   __global float* target, const WarpPlan plan) {
  index_t sample = get_global_id(0);
  const index_t lane = take(&sample, plan.lanes), x = take(&sample, plan.w);
  const index_t y = take(&sample, plan.h), block = take(&sample, plan.blocks);
  if (sample >= plan.samples.n) return;
  const index_t h = plan.samples.h, w = plan.samples.w;
  index_t image = sample;
  float down, across;
  if (plan.is_crop) {
    places += sample * (1 + h + w);
    const bool exists = places[0] >= 0 && places[0] < plan.images.n;
    image = exists ? (index_t)places[0] : 0;
    down = exists ? places[1 + y] : NAN, across = places[1 + h + x];
  } else {
    places += 2 * ((sample * h + y) * w + x);
    down = places[1], across = places[0];
  }
  const Taps rows = place(plan, plan.rows, down), columns = place(plan, plan.columns, across);
  const float start = isnan(down + across) ? plan.fill : 0;
  const index_t step = plan.lanes.value * plan.blocks.value;
  for (index_t c = lane + block; c < plan.samples.c; c += step) {
    const index_t own = offset_of(plan.samples, sample, y, x, c);
    float sum = start;
    EACH (tap, 4) {
      const int i = tap / 2, j = tap % 2;
      if (!rows.exists[i] || !columns.exists[j]) continue;
      const index_t at = offset_of(plan.images, image, rows.first + i, columns.first + j, c);
      const float weight = rows.weights[i] * columns.weights[j];
      if (IS_ADJOINT) {
        add_atomically(target + at, weight * WIDEN(DTYPE)(source[own]));
      } else {
        sum = multiply_add(weight, (float)WIDEN(DTYPE)(source[at]), sum);
      }
    }
    if (!IS_ADJOINT) target[own] = sum;
  }
}
