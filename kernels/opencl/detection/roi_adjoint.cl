// The adjoints of roi_pool and roi_align. Each square of TILE x TILE pixels gathers from the bins
// that read it, in the rois' order, so sums need no atomics and have the same bits on every run.
#define ELEMENT STORED(DTYPE)
#include "channel_packs.cl"
#include "roi_tables.cl"

typedef struct {
  Image features, change, result;  // `features` gives meaning to roi_pool's places
  Walk walk;
  long words, roi_taps;
} RoiAdjointPlan;

#if IS_POOL
typedef index_t Source;  // the place of each bin's maximum, with adjacent channels
#else
typedef Tap Source;
#endif

// The bins of one roi that read a tile's rows, or its columns.
typedef struct {
  Readers lines[TILE];
  int begin, end;
} Side;

// Lines past the last repeat it.
static inline Side side_of(__global const Readers* readers, index_t first, index_t length) {
  Side side;
  side.begin = INT_MAX, side.end = 0;
  EACH (i, TILE) {
    const Readers line = side.lines[i] = readers[min(first + i, length - 1)];
    if (line.end) side.begin = min(side.begin, line.begin), side.end = max(side.end, line.end);
  }
  return side;
}

#if !IS_POOL
static inline float weight_of(Readers line, int bin, __global const Bin* bins,
                              __global const Tap* taps, int pixel) {
  if (bin < line.begin || bin >= line.end) return 0;
  if (bin > line.begin + 1) return weight_in(bins[bin], taps, pixel);
  return bin == line.begin ? line.first_weight : line.second_weight;
}
#endif

// Adds the terms of up to two by two bins from `bin` on, whose loads overlap.
static inline void add_bins(float sums[TILE * TILE][PACK], Position at, Position bin, Side down,
                            Side across, __global const Bin* bins, __global const Source* sources,
                            __global const ELEMENT* change, RoiAdjointPlan plan) {
  const index_t rows = plan.change.h, columns = plan.change.w;
  Pack terms[4] = {0};
  Places maxima[4] = {0};
  bool exists[4];
  EACH (j, 4) {
    const index_t y = bin.y + j / 2, x = bin.x + j % 2, number = (bin.n * rows + y) * columns + x;
    exists[j] = y < down.end && x < across.end;
    if (exists[j]) terms[j] = load_pack(change + offset_of(plan.change, bin.n, y, x, at.c));
    if (exists[j] && IS_POOL) {
      maxima[j] = *(__global const Places*)(sources + (number * (index_t)plan.change.c + at.c));
    }
  }
#if IS_POOL
  EACH (j, 4) {
    if (!exists[j]) continue;
    EACH (p, TILE * TILE) {
      const index_t place = offset_of(plan.features, at.n, at.y + p / TILE, at.x + p % TILE, 0);
      EACH (i, PACK)
        if (maxima[j].at[i] == place) sums[p][i] += WIDEN(DTYPE)(terms[j].at[i]);
    }
  }
#else
  bins += bin.n * (rows + columns), sources += bin.n * (index_t)plan.roi_taps;
  float row_weights[2][TILE], column_weights[2][TILE];
  EACH (j, 2)
    EACH (i, TILE) {
      row_weights[j][i] = weight_of(down.lines[i], bin.y + j, bins, sources, at.y + i);
      column_weights[j][i] = weight_of(across.lines[i], bin.x + j, bins + rows, sources, at.x + i);
    }
  EACH (j, 4) {
    if (!exists[j]) continue;
    EACH (p, TILE * TILE) {
      const float weight = row_weights[j / 2][p / TILE] * column_weights[j % 2][p % TILE];
      if (weight == 0) continue;  // so that a NaN reaches only the pixels that its bin read
      EACH (i, PACK) sums[p][i] = multiply_add(WIDEN(DTYPE)(terms[j].at[i]), weight, sums[p][i]);
    }
  }
#endif
}

__kernel void roi_adjoint(__global const ulong* restrict marks,
                          __global const Readers* restrict readers,
                          __global const Bin* restrict bins,
                          __global const Source* restrict sources,
                          __global const ELEMENT* restrict change,
                          __global ELEMENT* restrict result, const RoiAdjointPlan plan) {
  Position at = walk_to(plan.walk, get_global_id(0)), bin;
  if (at.c >= plan.result.c) return;
  at.y *= TILE, at.x *= TILE;
  const index_t height = plan.result.h, width = plan.result.w, words = plan.words;
  marks += at.n * (height + width) * words;
  float sums[TILE * TILE][PACK] = {0};
  for (index_t word = 0; word < words; ++word) {
    ulong in_rows = 0, in_columns = 0;
    EACH (i, TILE) {
      in_rows |= marks[min(at.y + i, height - 1) * words + word];
      in_columns |= marks[(height + min(at.x + i, width - 1)) * words + word];
    }
    for (ulong bits = in_rows & in_columns; bits; bits ^= 1UL << (63 - clz(bits))) {
      bin.n = word * 64 + clz(bits);
      __global const Readers* lines = readers + bin.n * (height + width);
      const Side down = side_of(lines, at.y, height), across = side_of(lines + height, at.x, width);
      for (bin.y = down.begin; bin.y < down.end; bin.y += 2) {
        for (bin.x = across.begin; bin.x < across.end; bin.x += 2) {
          add_bins(sums, at, bin, down, across, bins, sources, change, plan);
        }
      }
    }
  }
  EACH (p, TILE * TILE) {
    const Position pixel = {at.n, at.y + p / TILE, at.x + p % TILE, at.c};
    Pack pack;
    EACH (i, PACK) pack.at[i] = NARROW(DTYPE)(sums[p][i]);
    if (pixel.y < height && pixel.x < width) store_pack(result, plan.result, pixel, pack);
  }
}
