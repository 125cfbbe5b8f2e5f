// space_to_batch and batch_to_space. Each walks over its result, and an item moves STEPS units. The
// geometry is a buffer, so it may be traced: block height and width, then the top, bottom, left and
// right margins.

#include "walk.cl"

typedef struct {
  Walk walk;
  Strides space, blocks;
  long height, width, block_rows, block_columns;  // of an image in `space`, and of one in `blocks`
  long block_area, phase_stride;                  // each pixel of a block has a part of the batch
  Divisor phase_runs;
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
                    height * width == plan.block_area &&
                    plan.height + given[2] + given[3] == plan.block_rows * height &&
                    plan.width + given[4] + given[5] == plan.block_columns * width;
  const Geometry geometry = {fits ? given[0] : 1, fits ? given[1] : 1, fits ? given[2] : 0,
                             fits ? given[4] : 0, fits};
  return geometry;
}

// A band is a run of STEPS pixels from each block in one row of them, so the source is read once.
__kernel void space_to_batch(__global const unit_t* restrict space,
                             __global const int* restrict given, __global unit_t* restrict blocks,
                             const SpaceBatchPlan plan) {
  if (get_global_id(0) >= plan.walk.items) return;
  const Place at = place_of(plan.walk, get_global_id(0));
  const Geometry block = geometry_of(given, plan);
  index_t row = at.band;
  const index_t phase = take(&row, plan.phase_runs) * STEPS;
  index_t down = phase == 0 ? 0 : phase / block.width, across = phase - down * block.width;
  unit_t units[STEPS];
  EACH (k, STEPS) {
    const index_t y = row * block.height + down - block.top;
    const index_t x = at.column * block.width + across - block.left;
    units[k] = fill_unit(plan.fill);
    if (block.fits && down < block.height && y >= 0 && y < (index_t)plan.height && x >= 0 &&
        x < (index_t)plan.width) {
      units[k] = space[pixel_at(plan.space, at, y, x)];
    }
    if (++across == block.width) across = 0, ++down;
  }
  const index_t to = pixel_at(plan.blocks, at, row, at.column);
  EACH (k, STEPS) {
    if (phase + k < (index_t)plan.block_area) {
      blocks[to + (phase + k) * (index_t)plan.phase_stride] = units[k];
    }
  }
}

__kernel void batch_to_space(__global const unit_t* restrict blocks,
                             __global const int* restrict given, __global unit_t* restrict space,
                             const SpaceBatchPlan plan) {
  if (get_global_id(0) >= plan.walk.items) return;
  const Place at = place_of(plan.walk, get_global_id(0));
  const Geometry block = geometry_of(given, plan);
  const index_t top = at.band * STEPS, rows = (index_t)plan.height - top;
  index_t row = top + block.top, column = at.column + block.left;
  index_t down = take_axis(&row, block.height);
  const index_t across = take_axis(&column, block.width);
  unit_t units[STEPS];
  EACH (k, STEPS) {
    units[k] = fill_unit(plan.fill);
    if (block.fits && k < rows) {
      const index_t part = (down * block.width + across) * (index_t)plan.phase_stride;
      units[k] = blocks[part + pixel_at(plan.blocks, at, row, column)];
    }
    if (++down == block.height) down = 0, ++row;
  }
  EACH (k, STEPS) {
    if (k < rows) space[pixel_at(plan.space, at, top + k, at.column)] = units[k];
  }
}
