// space_to_batch and batch_to_space. The geometry is a buffer, so it may be traced:
// block height and width, then the top, bottom, left and right margins.

typedef struct {
  Image space, blocks;
  long block_area;
  Fill fill;
} SpaceBatchPlan;

static inline bool fits(__global const int* geometry, SpaceBatchPlan plan) {
  const long height = geometry[0], width = geometry[1];
  return height >= 1 && width >= 1 &&
         (geometry[2] | geometry[3] | geometry[4] | geometry[5]) >= 0 &&
         height * width == plan.block_area &&
         plan.space.h + geometry[2] + geometry[3] == plan.blocks.h * height &&
         plan.space.w + geometry[4] + geometry[5] == plan.blocks.w * width;
}

__kernel void space_to_batch(__global const unit_t* space, __global const int* geometry,
                             __global unit_t* blocks, const SpaceBatchPlan plan) {
  const Position at = position_of(plan.blocks, get_global_id(0));
  if (at.n >= plan.blocks.n) return;
  unit_t value = fill_unit(plan.fill);
  if (fits(geometry, plan)) {
    index_t phase = at.n;
    const index_t image = take_axis(&phase, plan.space.n);
    const index_t x = at.x * geometry[1] + take_axis(&phase, geometry[1]) - geometry[4];
    const index_t y = at.y * geometry[0] + phase - geometry[2];
    if (y >= 0 && y < plan.space.h && x >= 0 && x < plan.space.w) {
      value = space[offset_of(plan.space, image, y, x, at.c)];
    }
  }
  blocks[offset_of(plan.blocks, at.n, at.y, at.x, at.c)] = value;
}

__kernel void batch_to_space(__global const unit_t* blocks, __global const int* geometry,
                             __global unit_t* space, const SpaceBatchPlan plan) {
  const Position at = position_of(plan.space, get_global_id(0));
  if (at.n >= plan.space.n) return;
  unit_t value = fill_unit(plan.fill);
  if (fits(geometry, plan)) {
    index_t y = at.y + geometry[2], x = at.x + geometry[4];
    const index_t phase = take_axis(&y, geometry[0]) * geometry[1] + take_axis(&x, geometry[1]);
    value = blocks[offset_of(plan.blocks, phase * (index_t)plan.space.n + at.n, y, x, at.c)];
  }
  space[offset_of(plan.space, at.n, at.y, at.x, at.c)] = value;
}
