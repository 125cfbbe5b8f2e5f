// A convolution as a matrix product with a row for each output pixel. Rows are gathered from the
// image as they are needed, so there is no im2col buffer.
#include "conv_common.cl"

// A place in the input, or a step from one.
typedef struct {
  index_t z, y, x, offset;
} Place;

#define NOWHERE \
  (-((index_t)1 << (8 * sizeof(index_t) - 2)))  // no step leads from it into the image

// The corner of a pixel's window.
static inline Place window_of(index_t pixel, index_t group, ConvPlan plan) {
  const bool exists = pixel < plan.pixels;
  Position at = pixel_at(exists ? pixel : 0, plan);
  Place corner;
  corner.z = enter_volume(&at.n, plan);
  corner.y = (index_t)plan.down.first + at.y * (index_t)plan.down.stride;
  corner.x = (index_t)plan.across.first + at.x * (index_t)plan.across.stride;
  corner.offset = offset_of(plan.x, at.n, corner.y, corner.x, group * (index_t)plan.channels.value);
  corner.y = exists ? corner.y : NOWHERE;
  return corner;
}

// The steps from a window's corner to four neighbouring values along the depth.
typedef struct {
  Place to[X_QUADS ? 1 : 4];
} Steps;

static inline Steps steps_at(index_t depth, index_t end, ConvPlan plan) {
  Steps steps;
  EACH (i, X_QUADS ? 1 : 4) {
    index_t rest = depth + i;
    const index_t channel = take(&rest, plan.channels);
    const index_t x = take(&rest, plan.window_width) * (index_t)plan.across.dilation;
    const index_t y = take_row(&rest, plan) * (index_t)plan.down.dilation;
    steps.to[i].z = rest;
    steps.to[i].offset = rest * (index_t)plan.x.n_stride + y * (index_t)plan.x.h_stride +
                         x * (index_t)plan.x.w_stride + channel;
    steps.to[i].y = y, steps.to[i].x = depth + i < end ? x : NOWHERE;
  }
  return steps;
}

static inline void gather(value_t* to, __global const STORED(X) * x, Place corner, Steps steps,
                          ConvPlan plan) {
  EACH (i, X_QUADS ? 1 : 4) {
    const Place step = steps.to[i];
    const bool inside = is_in_volume(corner.z + step.z, plan) &&
                        (unsigned_index_t)(corner.y + step.y) < (unsigned_index_t)plan.x.h &&
                        (unsigned_index_t)(corner.x + step.x) < (unsigned_index_t)plan.x.w;
#if X_QUADS
    read_x(to, x + (corner.offset + step.offset), inside ? 4 : 0, plan);
#else
    to[i] = inside ? decode(WIDEN(X)(x[corner.offset + step.offset]), plan.x_encoding) : 0;
#endif
  }
}

// Which part of the product an item or a work-group has.
typedef struct {
  index_t column_tile, group, row_tile, split, begin, end;
} Share;

static inline Share share_of(index_t number, ConvPlan plan) {
  Share share;
  share.column_tile = take(&number, plan.column_tiles), share.group = take(&number, plan.groups);
  share.row_tile = take(&number, plan.row_tiles), share.split = number;
  share.begin = number * (index_t)plan.split_depth;
  share.end = min(share.begin + (index_t)plan.split_depth, (index_t)plan.depth);
  return share;
}

// Partial sums are in whole quads, so that each group's filters start on one.
static inline __global value4_t* partial_at(index_t split, index_t pixel, index_t group,
                                            index_t filter, CONV_PARAMETERS) {
  const index_t row = (split * (index_t)plan.pixels + pixel) * (index_t)plan.groups.value + group;
  return (__global value4_t*)partial + row * (((index_t)plan.filters + 3) >> 2) + (filter >> 2);
}

// Stores four filters of four pixels in a row. A pixel's sums are `pitch` after the last one's.
static inline void deliver(const value_t* sums, int pitch, index_t pixel, index_t filter,
                           Share share, CONV_PARAMETERS) {
  const index_t count = (index_t)plan.filters - filter;
  if (count <= 0) return;
  if (plan.splits > 1) {
    EACH (i, 4) {
      if (pixel + i >= plan.pixels) continue;
      *partial_at(share.split, pixel + i, share.group, filter, CONV_ARGUMENTS) =
          as_quad(sums + i * pitch);
    }
    return;
  }
  Position at[4];
  Addends addends[4];
  EACH (i, 4) {
    at[i] = pixel_at(min(pixel + i, (index_t)plan.pixels - 1), plan);
    at[i].c = share.group * (index_t)plan.filters + filter;
    addends[i] = addends_at(at[i], count, CONV_ARGUMENTS);
  }
  EACH (i, 4) {
    store_results(sums + i * pitch, addends[i], at[i], pixel + i < plan.pixels ? count : 0,
                  CONV_ARGUMENTS);
  }
}

// After a product whose depth was split. Here a tile is one pixel's quad of filters.
__kernel void add_splits(CONV_PARAMETERS) {
  const Share share = share_of(get_global_id(0), plan);
  if (share.split > 0) return;
  const index_t filter = 4 * share.column_tile, count = (index_t)plan.filters - filter;
  Position at = pixel_at(share.row_tile, plan);
  at.c = share.group * (index_t)plan.filters + filter;
  const Addends addends = addends_at(at, count, CONV_ARGUMENTS);
  value_t sums[4] = {0, 0, 0, 0};
#pragma unroll 4
  for (index_t split = 0; split < plan.splits; ++split) {
    const value4_t part = *partial_at(split, share.row_tile, share.group, filter, CONV_ARGUMENTS);
    sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
  }
  store_results(sums, addends, at, count, CONV_ARGUMENTS);
}
