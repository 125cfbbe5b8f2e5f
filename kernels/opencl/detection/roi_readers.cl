// Turns the tables of bins inside out, so that an adjoint can find what read each pixel.
#include "roi_tables.cl"

typedef struct {
  long rois, rows, columns, roi_taps;  // roi_pool has no taps
  long images, height, words;
  Divisor lines;  // of one image: its rows, then its columns
} ReadersPlan;

// An item for each line of each roi.
__kernel void find_readers(__global const Bin* restrict bins, __global const Tap* restrict taps,
                           __global Readers* restrict readers, const ReadersPlan plan) {
  index_t k = get_global_id(0);
  const index_t line = take(&k, plan.lines);
  if (k >= plan.rois) return;
  const bool is_row = line < plan.height;
  const index_t pixel = is_row ? line : line - plan.height;
  bins += k * (plan.rows + plan.columns) + (is_row ? 0 : plan.rows);
  Readers found = {0, 0, 0, 0};
  for (int i = 0; i < (int)(is_row ? plan.rows : plan.columns); ++i) {
    const Bin bin = bins[i];
    if (pixel < bin.begin || pixel >= bin.end) continue;
    const float weight = plan.roi_taps ? weight_in(bin, taps + k * plan.roi_taps, pixel) : 1;
    if (weight == 0) continue;
    if (found.end == 0) found.begin = i, found.first_weight = weight;
    if (i == found.begin + 1) found.second_weight = weight;
    found.end = i + 1;
  }
  readers[get_global_id(0)] = found;
}

// For each line of each image, a bit for each roi that reads it. High bits come first.
__kernel void mark_readers(__global const Origin* restrict origins,
                           __global const Readers* restrict readers, __global ulong* restrict marks,
                           const ReadersPlan plan) {
  index_t word = get_global_id(0);
  const index_t line = take(&word, plan.lines), image = take_axis(&word, plan.images);
  if (word >= plan.words) return;
  ulong bits = 0;
#pragma unroll 8
  for (int i = 0; i < 64; ++i) {
    const index_t k = min(word * 64 + i, (index_t)plan.rois - 1);
    const bool reads = (origins[k].image == image) & (readers[k * plan.lines.value + line].end > 0);
    bits = bits << 1 | (reads && k == word * 64 + i);
  }
  marks[(image * plan.lines.value + line) * plan.words + word] = bits;
}
