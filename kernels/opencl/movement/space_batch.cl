// space_to_batch and batch_to_space. Each walks over its result, and an item moves STEPS units. The
// geometry is a buffer, so it may be traced: block height and width, then the top, bottom, left and
// right margins.

#include "walk.cl"

typedef struct {
  Walk walk;
  Strides space, blocks;
  long height, width, block_rows, block_columns;  // of an image in `space`, and of one in `blocks`
  Divisor block_area;
  long phase_stride;  // each pixel of a block has a part of the batch
  Fill fill;
} SpaceBatchPlan;

typedef struct {
  int height, width, top, left;
  bool fits;
} Geometry;

// One that does not fit is replaced by one that is harmless.
static inline Geometry geometry_of(__global const int* given, SpaceBatchPlan plan) {
  const long height = given[0], width = given[1];
  const bool fits = height >= 1 && width >= 1 && (given[2] | given[3] | given[4] | given[5]) >= 0 &&
                    height * width == plan.block_area.value &&
                    plan.height + given[2] + given[3] == plan.block_rows * height &&
                    plan.width + given[4] + given[5] == plan.block_columns * width;
  const Geometry geometry = {fits ? given[0] : 1, fits ? given[1] : 1, fits ? given[2] : 0,
                             fits ? given[4] : 0, fits};
  return geometry;
}

static inline bool is_below(unsigned_index_t index, unsigned_index_t end) { return index < end; }

// An item takes the pixels of a block, and then of the one below, so the source is read once.
__kernel void space_to_batch(__global const unit_t* space, __global const int* restrict given,
                             __global unit_t* blocks, const SpaceBatchPlan plan) {
  if (get_global_id(0) >= plan.walk.items) return;
  const Place at = place_of(plan.walk, get_global_id(0));
  const Geometry block = geometry_of(given, plan);
  index_t row = at.band * STEPS;
  index_t phase = take(&row, plan.block_area);
  const index_t down = phase == 0 ? 0 : phase / block.width;
  const index_t left = at.column * block.width - block.left, right = left + block.width;
  index_t y = row * block.height + down - block.top, x = left + phase - down * block.width;
  const index_t height = block.fits ? plan.height : 0, area = plan.block_area.value;
  __global const unit_t* image = space + pixel_at(plan.space, at, 0, 0);
  unit_t units[STEPS];
  EACH (k, STEPS) {
    const bool is_inside = is_below(y, height) && is_below(x, plan.width);
    units[k] = fill_unit(plan.fill);
    if (is_inside) units[k] = image[y * (index_t)plan.space.row + x * (index_t)plan.space.column];
    if (++x == right) x = left, ++y;
  }
  const index_t count = (index_t)plan.block_rows * area - at.band * STEPS, step = plan.phase_stride;
  index_t to = pixel_at(plan.blocks, at, row, at.column) + phase * step;
  EACH (k, STEPS) {
    if (k < count) blocks[to] = units[k];
    to += step;
    if (++phase == area) phase = 0, to += (index_t)plan.blocks.row - area * step;
  }
}

__kernel void batch_to_space(__global const unit_t* blocks, __global const int* restrict given,
                             __global unit_t* space, const SpaceBatchPlan plan) {
  if (get_global_id(0) >= plan.walk.items) return;
  const Place at = place_of(plan.walk, get_global_id(0));
  const Geometry block = geometry_of(given, plan);
  const index_t top = at.band * STEPS, rows = (index_t)plan.height - top;
  index_t row = top + block.top, column = at.column + block.left;
  index_t down = take_axis(&row, block.height);
  const index_t across = take_axis(&column, block.width);
  const index_t step = block.width * (index_t)plan.phase_stride, count = block.fits ? rows : 0;
  index_t from =
      pixel_at(plan.blocks, at, row, column) + down * step + across * (index_t)plan.phase_stride;
  unit_t units[STEPS];
  EACH (k, STEPS) {
    units[k] = fill_unit(plan.fill);
    if (k < count) units[k] = blocks[from];
    from += step;
    if (++down == block.height) down = 0, from += (index_t)plan.blocks.row - block.height * step;
  }
  index_t to = pixel_at(plan.space, at, top, at.column);
  EACH (k, STEPS) {
    if (k < rows) space[to] = units[k];
    to += (index_t)plan.space.row;
  }
}
