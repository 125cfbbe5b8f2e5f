// roi_pool on the bins that roi_bins.cl has placed. KEEPS says what becomes of each bin's first
// maximum. FLOAT names the dtype if it is one that widens; float64 is compared as integers.
#include "channel_packs.cl"
#include "roi_tables.cl"

#define MAXIMUM 0
#define TANGENT 1  // the element of `tangent` at the same place
#define PLACE 2    // the offset of its pixel, or -1 for an empty bin; channels are adjacent

#define LOADS (PACK > 1 ? 4 : 8)  // in flight

typedef struct {
  Image features, pooled;
  Walk walk;
  Fill fill;
} RoiPoolPlan;

#ifdef IS_FLOAT64
static inline long key_of(long bits) {
  const long magnitude = bits & 0x7FFFFFFFFFFFFFFFL, infinity = 0x7FF0000000000000L;
  return magnitude > infinity ? infinity + 1 : bits < 0 ? -magnitude : magnitude;
}
#endif

// NaN is the largest.
static inline bool exceeds(ELEMENT value, ELEMENT best) {
#if defined(FLOAT)
  return !(WIDEN(FLOAT)(value) <= WIDEN(FLOAT)(best)) & !isnan(WIDEN(FLOAT)(best));
#elif defined(IS_FLOAT64)
  return key_of(value) > key_of(best);
#else
  return value > best;
#endif
}

// Goes through a bin that is not empty, LOADS pixels at a time. Its last pixel may be read again.
static inline Pack first_maxima(__global const ELEMENT* channels, Image features, int image,
                                Bin rows, Bin columns, Places* places) {
  const index_t last = offset_of(features, image, rows.end - 1, columns.end - 1, 0);
  const int width = columns.end - columns.begin;
  const index_t step = features.w_stride, to_next_row = features.h_stride - (width - 1) * step;
  index_t place = offset_of(features, image, rows.begin, columns.begin, 0);
  Pack best = load_pack(channels + place);
  EACH (i, PACK) places->at[i] = place;
  for (int x = 0; place < last;) {
    Pack pixels[LOADS];
    index_t read[LOADS];
    EACH (j, LOADS) {
      x = x + 1 == width ? 0 : x + 1;
      read[j] = place = min(place + (x ? step : to_next_row), last);
      pixels[j] = load_pack(channels + place);
    }
    EACH (j, LOADS) {
      EACH (i, PACK) {
        const bool is_better = exceeds(pixels[j].at[i], best.at[i]);
        best.at[i] = is_better ? pixels[j].at[i] : best.at[i];
        places->at[i] = is_better ? read[j] : places->at[i];
      }
    }
  }
  return best;
}

__kernel void roi_pool(__global const Origin* restrict origins, __global const Bin* restrict bins,
                       __global const ELEMENT* restrict features,
                       __global const ELEMENT* restrict tangent, __global ELEMENT* restrict pooled,
                       const RoiPoolPlan plan) {
  const Position at = walk_to(plan.walk, get_global_id(0));
  if (at.c >= plan.pooled.c) return;
  bins += at.n * (index_t)(plan.pooled.h + plan.pooled.w);
  const Bin rows = bins[at.y], columns = bins[(index_t)plan.pooled.h + at.x];
  const int image = origins[at.n].image;
  const index_t channel = at.c * (index_t)plan.features.c_stride;
  Pack kept;
  Places places;
  EACH (i, PACK) kept.at[i] = (ELEMENT)plan.fill.low, places.at[i] = -1;
  if (rows.begin < rows.end && columns.begin < columns.end) {
    kept = first_maxima(features + channel, plan.features, image, rows, columns, &places);
    if (KEEPS == TANGENT)
      EACH (i, PACK) kept.at[i] = tangent[places.at[i] + channel + i];
  }
  if (KEEPS == PLACE) {
    ((__global Places*)pooled)[offset_of(plan.pooled, at.n, at.y, at.x, at.c) / PACK] = places;
  } else {
    store_pack(pooled, plan.pooled, at, kept);
  }
}
