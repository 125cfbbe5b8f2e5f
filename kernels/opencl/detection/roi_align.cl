// roi_align on up to eight levels of features, from the taps that roi_bins.cl has listed.
#define ELEMENT STORED(DTYPE)
#include "channel_packs.cl"
#include "roi_tables.cl"

typedef struct {
  Image pooled;
  Walk walk;
  long roi_taps;
  long zero_point, lowest, highest;  // of a quantized result
} RoiAlignPlan;

#if QUANTIZED
typedef int sum_t;
// Each column's sum is rounded to sixteen bits, so that the sum of the columns fits.
#define COLUMN_SHIFT (WEIGHT_BITS - 8)

static inline int add_pixel(int column, ELEMENT pixel, int zero_point, int weight) {
  return column + (pixel - zero_point) * weight;
}

static inline int add_column(int sum, int column, int weight) {
  return sum + ((column + (1 << (COLUMN_SHIFT - 1))) >> COLUMN_SHIFT) * weight;
}

static inline ELEMENT finish(int sum, __global const float* multiplier, RoiAlignPlan plan) {
  const float stored = rint((float)sum * *multiplier) + (float)(int)plan.zero_point;
  return (int)fmin(fmax(stored, (float)(int)plan.lowest), (float)(int)plan.highest);
}
#else
typedef float sum_t;

static inline float add_pixel(float column, ELEMENT pixel, int zero_point, float weight) {
  return multiply_add(WIDEN(DTYPE)(pixel), weight, column);
}

static inline float add_column(float sum, float column, float weight) {
  return multiply_add(column, weight, sum);
}

static inline ELEMENT finish(float sum, __global const float* multiplier, RoiAlignPlan plan) {
  return NARROW(DTYPE)(sum);
}
#endif

#define LOADS 4  // in flight; the rows of a bin with two samples
#define LEVEL(number) __global const ELEMENT* restrict level##number

__kernel void roi_align(__global const Origin* restrict origins, __global const Bin* restrict bins,
                        __global const Tap* restrict taps, __global const Level* restrict levels,
                        __global const float* restrict multipliers, LEVEL(0), LEVEL(1), LEVEL(2),
                        LEVEL(3), LEVEL(4), LEVEL(5), LEVEL(6), LEVEL(7),
                        __global ELEMENT* restrict pooled, const RoiAlignPlan plan) {
  const Position at = walk_to(plan.walk, get_global_id(0));
  if (at.c >= plan.pooled.c) return;
  bins += at.n * (index_t)(plan.pooled.h + plan.pooled.w);
  taps += at.n * (index_t)plan.roi_taps;
  const Bin rows = bins[at.y], columns = bins[(index_t)plan.pooled.h + at.x];
  const Origin origin = origins[at.n];
  const int n = origin.level, zero_point = levels[n].zero_point;
  const Image features = levels[n].features;
  __global const ELEMENT* channels = n < 4   ? n < 2   ? n < 1 ? level0 : level1
                                               : n < 3 ? level2
                                                       : level3
                                     : n < 6 ? n < 5 ? level4 : level5
                                     : n < 7 ? level6
                                             : level7;
  channels += offset_of(features, origin.image, 0, 0, at.c);

  sum_t sums[PACK] = {0};
  for (int x = columns.first_tap; x < columns.end_tap; ++x) {
    const Tap across = taps[x];
    const index_t top = across.pixel * (index_t)features.w_stride;
    sum_t column[PACK] = {0};
    for (int y = rows.first_tap; y < rows.end_tap; y += LOADS) {
      Pack pixels[LOADS] = {0};
      sum_t weights[LOADS];
      EACH (j, LOADS) {
        const Tap down = taps[min(y + j, rows.end_tap - 1)];
        const index_t place = top + down.pixel * (index_t)features.h_stride;
        weights[j] = y + j < rows.end_tap ? down.weight : 0;
        if (y + j < rows.end_tap) pixels[j] = load_pack(channels + place);
      }
      EACH (j, LOADS) {
        EACH (i, PACK) column[i] = add_pixel(column[i], pixels[j].at[i], zero_point, weights[j]);
      }
    }
    EACH (i, PACK) sums[i] = add_column(sums[i], column[i], across.weight);
  }
  Pack means;
  multipliers += n * (index_t)plan.pooled.c + at.c;
  EACH (i, PACK) means.at[i] = finish(sums[i], multipliers + i, plan);
  store_pack(pooled, plan.pooled, at, means);
}
