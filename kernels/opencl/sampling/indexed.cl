// Maxima with their indices, and pixels that move by indices; see ops/sampling/indexed.py. Images
// are dense and channels-last. An item does one value.
#include "atomic_sums.cl"

typedef struct {
  long items, word;
} FillWordsPlan;

__kernel void fill_words(__global int* words, const FillWordsPlan plan) {
  if (get_global_id(0) < plan.items) words[get_global_id(0)] = (int)plan.word;
}

typedef struct {
  int first, count;
} Window;

typedef struct {
  Image images, pooled;
  Divisor c, w, h;
  long row_gap, column_gap;
} MaximaPlan;

__kernel void indexed_max_pool(__global const float* images, __global const Window* rows,
                               __global const Window* columns, __global float* maxima,
                               __global int* indices, const MaximaPlan plan) {
  index_t image = get_global_id(0);
  const index_t channel = take(&image, plan.c);
  const Window across = columns[take(&image, plan.w)];
  const Window down = rows[take(&image, plan.h)];
  if (image >= plan.pooled.n) return;
  float best = -INFINITY;
  int place = -1;
  for (int i = 0; i < down.count; ++i) {
    for (int j = 0; j < across.count; ++j) {
      const int y = down.first + i * (int)plan.row_gap, x = across.first + j * (int)plan.column_gap;
      const float value = images[offset_of(plan.images, image, y, x, channel)];
      if (value > best || isnan(value) || place < 0)
        best = value, place = y * (int)plan.images.w + x;
    }
  }
  maxima[get_global_id(0)] = best, indices[get_global_id(0)] = place;
}

typedef struct {
  long items, pixels;
  Fill fill;
  Divisor channels, indices;
} IndexingPlan;

// The offset of the value that an item's index names, or -1.
static inline index_t named_by(IndexingPlan plan, __global const int* indices, index_t item) {
  const int pixel = indices[item];
  if (pixel < 0 || pixel >= plan.pixels) return -1;
  const index_t channel = take(&item, plan.channels), image = divide(item, plan.indices);
  return (image * (index_t)plan.pixels + pixel) * (index_t)plan.channels.value + channel;
}

__kernel void take_pixels(__global const unit_t* images, __global const int* indices,
                          __global unit_t* taken, const IndexingPlan plan) {
  if (get_global_id(0) >= plan.items) return;
  const index_t at = named_by(plan, indices, get_global_id(0));
  taken[get_global_id(0)] = at < 0 ? fill_unit(plan.fill) : images[at];
}

__kernel void take_pixels_adjoint(__global const float* changes, __global const int* indices,
                                  __global float* sums, const IndexingPlan plan) {
  if (get_global_id(0) >= plan.items) return;
  const index_t at = named_by(plan, indices, get_global_id(0));
  if (at >= 0) add_atomically(sums + at, changes[get_global_id(0)]);
}

__kernel void last_writers(__global const int* indices, __global int* writers,
                           const IndexingPlan plan) {
  if (get_global_id(0) >= plan.items) return;
  const index_t at = named_by(plan, indices, get_global_id(0));
  index_t pixel = divide(get_global_id(0), plan.channels);
  if (at >= 0) atomic_max(writers + at, (int)take(&pixel, plan.indices));
}
