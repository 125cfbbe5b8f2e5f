// The gradient of a convolution in its weights, where matmul_tiled.cl does not suit. An item sums a
// few weights over a slab of the output's pixels, and a second kernel adds up the slabs.

typedef struct {
  long first, stride, dilation;
  Divisor spacing;  // of the input's pixels
} Walk;

typedef struct {
  Image x, cotangent;
  Walk deep, down, across;
  Divisor width, height, planes;                                        // of the cotangent
  Divisor filter_quads, groups, channel_quads, taps_x, taps_y, taps_z;  // fastest first
  long x_planes, channels, filters, weights, pixels, slabs, slab_pixels;
} WeightAdjointPlan;

// The input that an output's tap meets, or -1 for padding and for the zeros between pixels.
static inline index_t input_at(index_t output, index_t tap, Walk walk, long length) {
  index_t at = (index_t)walk.first + output * (index_t)walk.stride + tap * (index_t)walk.dilation;
  return at < 0 || take(&at, walk.spacing) != 0 || at >= length ? -1 : at;
}

#if DEPTHWISE_TAPS

// An item has four channels of a row of taps.
__kernel void sum_depthwise_slabs(__global const float4* x, __global const float4* cotangent,
                                  __global float4* sums, const WeightAdjointPlan plan) {
  index_t slab = get_global_id(0);
  const index_t quad = take(&slab, plan.groups), quads = plan.groups.value;
  const index_t tap_y = take(&slab, plan.taps_y), tap_z = take(&slab, plan.taps_z);
  if (slab >= plan.slabs) return;
  const index_t first = slab * (index_t)plan.slab_pixels;
  const index_t end = min(first + (index_t)plan.slab_pixels, (index_t)plan.pixels);
  float4 totals[DEPTHWISE_TAPS];
  EACH (i, DEPTHWISE_TAPS) totals[i].x = totals[i].y = totals[i].z = totals[i].w = 0;
#pragma unroll 2
  for (index_t pixel = first; pixel < end; ++pixel) {
    index_t volume = pixel;
    const index_t column = take(&volume, plan.width);
    const index_t y = input_at(take(&volume, plan.height), tap_y, plan.down, plan.x.h);
    const index_t z = input_at(take(&volume, plan.planes), tap_z, plan.deep, plan.x_planes);
    const index_t row = (volume * (index_t)plan.x_planes + z) * (index_t)plan.x.h + y;
    const float4 b = cotangent[pixel * quads + quad];
    EACH (i, DEPTHWISE_TAPS) {
      const index_t at = input_at(column, i, plan.across, plan.x.w);
      if ((z | y | at) < 0) continue;
      const float4 a = x[(row * (index_t)plan.x.w + at) * quads + quad];
      totals[i].x = multiply_add(a.x, b.x, totals[i].x);
      totals[i].y = multiply_add(a.y, b.y, totals[i].y);
      totals[i].z = multiply_add(a.z, b.z, totals[i].z);
      totals[i].w = multiply_add(a.w, b.w, totals[i].w);
    }
  }
  const index_t tap = (tap_z * (index_t)plan.taps_y.value + tap_y) * DEPTHWISE_TAPS;
  EACH (i, DEPTHWISE_TAPS)
    sums[slab * ((index_t)plan.weights / 4) + (tap + i) * quads + quad] = totals[i];
}

#endif

// An item has one tap's block of four channels by four filters.
__kernel void sum_slabs(__global const float* x, __global const float* cotangent,
                        __global float* sums, const WeightAdjointPlan plan) {
  index_t slab = get_global_id(0);
  const index_t filter = 4 * take(&slab, plan.filter_quads), group = take(&slab, plan.groups);
  const index_t channel = 4 * take(&slab, plan.channel_quads);
  const index_t tap_x = take(&slab, plan.taps_x), tap_y = take(&slab, plan.taps_y),
                tap_z = take(&slab, plan.taps_z);
  if (slab >= plan.slabs) return;
  const index_t channels = plan.channels, filters = plan.filters,
                first = slab * (index_t)plan.slab_pixels;
  float block[16];
  EACH (i, 16) block[i] = 0;
  for (index_t pixel = first; pixel < min(first + (index_t)plan.slab_pixels, (index_t)plan.pixels);
       ++pixel) {
    index_t n = pixel;
    const index_t column = take(&n, plan.width), row = take(&n, plan.height);
    const index_t y = input_at(row, tap_y, plan.down, plan.x.h),
                  at = input_at(column, tap_x, plan.across, plan.x.w);
    index_t volume = n;
    const index_t z = input_at(take(&volume, plan.planes), tap_z, plan.deep, plan.x_planes);
    if (z < 0 || y < 0 || at < 0) continue;
    __global const float* a = x + offset_of(plan.x, volume * (index_t)plan.x_planes + z, y, at,
                                            group * channels + channel);
    __global const float* b =
        cotangent + offset_of(plan.cotangent, n, row, column, group * filters + filter);
    EACH (i, 16) {
      if (channel + i / 4 < channels && filter + i % 4 < filters)
        block[i] = multiply_add(a[i / 4], b[i % 4], block[i]);
    }
  }
  const index_t tap = (tap_z * (index_t)plan.taps_y.value + tap_y) * (index_t)plan.taps_x.value +
                      tap_x,
                columns = plan.cotangent.c;
  sums += slab * (index_t)plan.weights + (tap * channels + channel) * columns + group * filters +
          filter;
  EACH (i, 16) {
    if (channel + i / 4 < channels && filter + i % 4 < filters)
      sums[i / 4 * columns + i % 4] = block[i];
  }
}

// Adds up the slabs in runs of `slab_pixels`.
__kernel void add_slabs(__global const float* sums, __global float* fewer,
                        const WeightAdjointPlan plan) {
  const index_t item = get_global_id(0), weights = plan.weights, run = plan.slab_pixels;
  const index_t first = item / weights * run, end = min(first + run, (index_t)plan.slabs);
  if (first >= end) return;
  float total = 0;
#pragma unroll 8
  for (index_t slab = first; slab < end; ++slab) total += sums[slab * weights + item % weights];
  fewer[item] = total;
}
