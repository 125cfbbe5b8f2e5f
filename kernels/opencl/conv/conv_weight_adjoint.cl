// The gradient of a convolution in its weights. An item sums one tap's block of four channels by
// four filters over a slab of the output's pixels, and a second kernel adds up the slabs.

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

__kernel void add_slabs(__global const float* sums, __global float* gradient,
                        const WeightAdjointPlan plan) {
  if (get_global_id(0) >= plan.weights) return;
  float total = 0;
  for (index_t slab = 0; slab < plan.slabs; ++slab)
    total += sums[slab * plan.weights + get_global_id(0)];
  gradient[get_global_id(0)] = total;
}
