// The adjoints of roi_pool and roi_align. Each pixel gathers from the bins that read it, in the
// regions' order, so the sums need no atomics and have the same bits on every run.
#define ELEMENT STORED(DTYPE)
#include "channel_packs.cl"
#include "roi_tables.cl"

typedef struct {
  Image features, change, result;  // `features` gives meaning to roi_pool's places
  Walk walk;
  long words, region_taps;
} RoiAdjointPlan;

#if IS_POOL
typedef index_t Source;  // the place of each bin's maximum, with adjacent channels
#else
typedef Tap Source;
#endif

// Zero for a bin that does not read the pixel.
static inline float weight_of(Readers readers, int bin, __global const Bin* bins,
                              __global const Source* taps, int pixel) {
  if (bin >= readers.end) return 0;
#if IS_POOL
  return 1;
#else
  if (bin > readers.begin + 1) return weight_in(bins[bin], taps, pixel);
  return bin == readers.begin ? readers.first_weight : readers.second_weight;
#endif
}

// Adds one region's terms, from two by two bins at a time so that their loads overlap.
static inline void add_region(float* sums, index_t k, Position at, Readers down, Readers across,
                              __global const Bin* bins, __global const Source* sources,
                              __global const ELEMENT* change, RoiAdjointPlan plan) {
  const index_t rows = plan.change.h, columns = plan.change.w;
  const index_t place = offset_of(plan.features, at.n, at.y, at.x, 0);
  bins += k * (rows + columns);
  sources += k * (index_t)plan.region_taps;
  for (int y = down.begin; y < down.end; y += 2) {
    for (int x = across.begin; x < across.end; x += 2) {
      float row_weights[2], column_weights[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        row_weights[j] = weight_of(down, y + j, bins, sources, at.y);
        column_weights[j] = weight_of(across, x + j, bins + rows, sources, at.x);
      }
      Pack terms[4] = {0};
      Places maxima[4] = {0};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (row_weights[j / 2] == 0 || column_weights[j % 2] == 0) continue;
        terms[j] = load_pack(change + offset_of(plan.change, k, y + j / 2, x + j % 2, at.c));
        const index_t bin = (k * rows + y + j / 2) * columns + x + j % 2;
        if (IS_POOL) {
          maxima[j] = *(__global const Places*)(sources + (bin * (index_t)plan.change.c + at.c));
        }
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float weight = row_weights[j / 2] * column_weights[j % 2];
        EACH_CHANNEL(i) {
          const float term = WIDEN(DTYPE)(terms[j].at[i]);
          if (!IS_POOL) sums[i] = fma(term, weight, sums[i]);
          if (IS_POOL && maxima[j].at[i] == place) sums[i] += term;
        }
      }
    }
  }
}

__kernel void roi_adjoint(__global const ulong* restrict marks,
                          __global const Readers* restrict readers,
                          __global const Bin* restrict bins,
                          __global const Source* restrict sources,
                          __global const ELEMENT* restrict change,
                          __global ELEMENT* restrict result, const RoiAdjointPlan plan) {
  const Position at = walk_to(plan.walk, get_global_id(0));
  if (at.c >= plan.result.c) return;
  const index_t lines = plan.result.h + plan.result.w, column = plan.result.h + at.x;
  const index_t words = plan.words;
  marks += at.n * lines * words;
  float sums[PACK] = {0};
  for (index_t word = 0; word < words; ++word) {
    for (ulong bits = marks[at.y * words + word] & marks[column * words + word]; bits;) {
      const int bit = clz(bits);
      const index_t k = word * 64 + bit;
      bits ^= 1UL << (63 - bit);
      add_region(sums, k, at, readers[k * lines + at.y], readers[k * lines + column], bins, sources,
                 change, plan);
    }
  }
  Pack pack;
  EACH_CHANNEL(i) pack.at[i] = NARROW(DTYPE)(sums[i]);
  store_pack(result, plan.result, at, pack);
}
