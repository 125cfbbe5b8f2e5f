// roi_pool and its derivatives. Values are compared as integers, so that every dtype works on
// every device: VALUE is an integer type of the right size, and for floats INFINITY_BITS is set.

typedef struct {
  Image features, pooled;
  float scale, unused;
  long is_torchvision;
  Fill fill;
} RoiPoolPlan;

static inline VALUE key_of(VALUE bits) {
#ifdef INFINITY_BITS
  const VALUE magnitude = bits & (VALUE)(~0UL >> (65 - 8 * sizeof(VALUE)));
  if (magnitude > (VALUE)INFINITY_BITS) return (VALUE)INFINITY_BITS + 1;  // NaN is the largest
  return bits < 0 ? -magnitude : magnitude;
#else
  return bits;
#endif
}

// The region's image, or -1 if it is unusable. Tested as floats, which a NaN fails.
static inline index_t image_of(__global const float* roi, RoiPoolPlan plan) {
  bool usable = roi[0] >= 0 && roi[0] < (float)plan.features.n;
  for (int i = 1; i < 5; ++i) usable = usable && fabs(roi[i] * plan.scale) <= 16777216.0f;
  return usable ? (index_t)roi[0] : -1;
}

typedef struct {
  int begin, end;
} Span;

static inline Span bin_span(float first, float last, int bin, int bins, long length,
                            __global const float* fractions, RoiPoolPlan plan) {
  const float start = round(first * plan.scale);
  float begin, end;
  if (plan.is_torchvision) {
    const float extent = fmax(round(last * plan.scale) - start + 1, 1.0f);
    float size = extent / (float)bins;  // may be off by 2.5 ulp, which one Newton step repairs
    size = fma(fma(-size, (float)bins, extent), 1.0f / (float)bins, size);
    begin = (float)bin * size, end = ceil((float)(bin + 1) * size);
  } else {
    const float extent = fmax(round((last - first) * plan.scale), 1.0f);
    begin = fractions[bin] * extent, end = fractions[bin + 1] * extent;
  }
  const Span span = {max((int)start + (int)begin, 0), (int)min((long)start + (long)end, length)};
  return span;
}

// The offset of the first maximum in a bin, or -1 if the bin is empty.
static inline index_t first_maximum(__global const VALUE* features, __global const float* rois,
                                    __global const float* fractions, Position bin,
                                    RoiPoolPlan plan) {
  __global const float* roi = rois + 5 * bin.n;
  const index_t image = image_of(roi, plan);
  if (image < 0) return -1;
  const Span rows =
      bin_span(roi[2], roi[4], bin.y, plan.pooled.h, plan.features.h, fractions, plan);
  const Span columns = bin_span(roi[1], roi[3], bin.x, plan.pooled.w, plan.features.w,
                                fractions + plan.pooled.h + 1, plan);
  index_t found = -1;
  VALUE best = 0;
  for (int y = rows.begin; y < rows.end; ++y) {
    for (int x = columns.begin; x < columns.end; ++x) {
      const index_t offset = offset_of(plan.features, image, y, x, bin.c);
      const VALUE key = key_of(features[offset]);
      if (found < 0 || key > best) best = key, found = offset;
    }
  }
  return found;
}

// Copies `values` at each maximum: the features themselves, or their tangent.
__kernel void roi_pool(__global const VALUE* features, __global const float* rois,
                       __global const float* fractions, __global const VALUE* values,
                       __global VALUE* pooled, const RoiPoolPlan plan) {
  const Position bin = position_of(plan.pooled, get_global_id(0));
  if (bin.n >= plan.pooled.n) return;
  const index_t found = first_maximum(features, rois, fractions, bin, plan);
  pooled[get_global_id(0)] = found < 0 ? (VALUE)plan.fill.low : values[found];
}

// One item for each channel of each image adds its terms in order, so sums need no atomics.
__kernel void roi_pool_adjoint(__global const VALUE* features, __global const float* rois,
                               __global const float* fractions, __global const float* pooled,
                               __global float* sums, const RoiPoolPlan plan) {
  index_t image = get_global_id(0);
  Position bin;
  bin.c = take_axis(&image, plan.features.c);
  if (image >= plan.features.n) return;
  for (index_t y = 0; y < plan.features.h; ++y) {
    for (index_t x = 0; x < plan.features.w; ++x)
      sums[offset_of(plan.features, image, y, x, bin.c)] = 0;
  }
  for (bin.n = 0; bin.n < plan.pooled.n; ++bin.n) {
    if (image_of(rois + 5 * bin.n, plan) != image) continue;
    for (bin.y = 0; bin.y < plan.pooled.h; ++bin.y) {
      for (bin.x = 0; bin.x < plan.pooled.w; ++bin.x) {
        const index_t found = first_maximum(features, rois, fractions, bin, plan);
        if (found >= 0) sums[found] += pooled[offset_of(plan.pooled, bin.n, bin.y, bin.x, bin.c)];
      }
    }
  }
}
