// Fills the tables of roi_tables.cl, with an item for each row or column of bins of each roi.
// All arithmetic is float32 in ACL's or torchvision's order, since another order moves some edges.
#include "roi_tables.cl"

typedef struct {
  long rois, rows, columns;
  Divisor bins;  // rows + columns
  long last_level;
} Grid;

// One axis of a roi, and the place of an item's bin along it.
typedef struct {
  Origin origin;
  bool is_usable, is_row;
  float first, last, scale;
  int bin, bins, length;
} Axis;

static inline Axis axis_of(__global const float* roi, __global const Level* levels, int level,
                           int bin, Grid grid) {
  const Image features = levels[level].features;
  Axis axis;
  axis.scale = levels[level].scale;
  axis.is_usable = roi[0] >= 0 && roi[0] < (float)features.n;  // as floats, which a NaN fails
  for (int i = 1; i < 5; ++i) axis.is_usable &= fabs(roi[i] * axis.scale) <= 16777216.0f;
  axis.origin.level = level, axis.origin.image = axis.is_usable ? (int)roi[0] : 0;
  axis.is_row = bin < grid.rows;
  axis.first = roi[1 + axis.is_row], axis.last = roi[3 + axis.is_row];
  axis.bin = axis.is_row ? bin : bin - grid.rows;
  axis.bins = axis.is_row ? grid.rows : grid.columns;
  axis.length = min(axis.is_row ? features.h : features.w, 1L << 30);  // no bin reaches so far
  return axis;
}

// A device's division may be off by 2.5 ulp, which one Newton step repairs.
static inline float quotient(float value, int count) {
  const float estimate = value / (float)count;
  return fma(fma(-estimate, (float)count, value), 1.0f / (float)count, estimate);
}

typedef struct {
  Grid grid;
  long is_torchvision;
} PoolBinsPlan;

// `fractions` holds p / bins for each edge: the rows', then the columns'.
__kernel void roi_pool_bins(__global const float* rois, __global const Level* levels,
                            __global const float* fractions, __global Origin* origins,
                            __global Bin* bins, const PoolBinsPlan plan) {
  index_t k = get_global_id(0);
  const int number = take(&k, plan.grid.bins);
  if (k >= plan.grid.rois) return;
  const Axis axis = axis_of(rois + 5 * k, levels, 0, number, plan.grid);
  if (number == 0) origins[k] = axis.origin;
  Bin bin = {0, 0, 0, 0};
  if (axis.is_usable) {
    const float start = round(axis.first * axis.scale);
    float begin, end;
    if (plan.is_torchvision) {
      const float step = quotient(fmax(round(axis.last * axis.scale) - start + 1, 1.0f), axis.bins);
      begin = (float)axis.bin * step, end = ceil((float)(axis.bin + 1) * step);
    } else {
      const float extent = fmax(round((axis.last - axis.first) * axis.scale), 1.0f);
      __global const float* edges = fractions + number + !axis.is_row;
      begin = edges[0] * extent, end = edges[1] * extent;
    }
    bin.begin = max((int)start + (int)begin, 0), bin.end = min((int)start + (int)end, axis.length);
  }
  bins[get_global_id(0)] = bin;
}

// The samples of one bin along one axis.
typedef struct {
  float start, step;
  int count;
} Samples;

// In rising order.
static inline float sample_at(Samples samples, int i) {
  const float steps = (float)(samples.step < 0 ? samples.count - 1 - i : i) + 0.5f;
  return samples.start + quotient(steps * samples.step, samples.count);
}

// The first sample from `low` on that is not below `edge`. It is usually one of the next few.
static inline int first_from(Samples samples, int low, float edge) {
  for (int high = samples.count, tries = 0; low < high; ++tries) {
    const int probe = tries < 3 ? low : low + (high - low) / 2;
    if (sample_at(samples, probe) < edge) {
      low = probe + 1;
    } else {
      high = probe;
    }
  }
  return low;
}

static inline int most_taps(Samples samples, int length) {
  const int low = (int)floor(sample_at(samples, 0));
  const int high = (int)floor(sample_at(samples, samples.count - 1)) + 1;
  if (high < 0 || low > length) return 0;
  return min((long)min(high, length - 1) - clamp(low, 0, length - 1) + 1, 2L * samples.count);
}

typedef struct {
  __global Tap* taps;
  int end, limit, count;
  bool is_whole;
  float given;
} TapList;

// Whole weights are differences of a rounded running total, so their errors do not add up.
static inline void append(TapList* list, int pixel, float share, float total) {
  Tap tap = {pixel, quotient(list->is_whole ? total : share, list->count)};
  if (list->is_whole) {
    tap.weight = rint(tap.weight * (1 << WEIGHT_BITS)) - list->given;
    list->given += tap.weight;
  }
  if (tap.weight != 0 && list->end < list->limit) list->taps[list->end++] = tap;
}

// Takes together the samples in a cell, between two pixels, so the work is bounded by the image.
static inline void append_samples(TapList* list, Samples samples, int length) {
  const int inside = first_from(samples, 0, -1.0f);
  const float beyond = as_float(as_uint((float)length) + 1);
  int next = inside, owed_pixel = 0;
  float owed = 0;
  while (next < samples.count) {
    const float first = sample_at(samples, next);
    if (first >= beyond) break;
    const int cell = min((int)floor(first), length - 1);
    if (cell != owed_pixel && owed != 0) append(list, owed_pixel, owed, next - inside), owed = 0;
    const bool is_last = cell == length - 1;
    const int end = first_from(samples, next + 1, is_last ? beyond : (float)(cell + 1));
    const float last = end == next + 1 ? first : sample_at(samples, end - 1), count = end - next;
    const float middle = ((first - (float)cell) + (last - (float)cell)) * 0.5f;
    const float upper = is_last ? 0 : cell < 0 ? count : count * middle;
    if (cell >= 0) append(list, cell, (count - upper) + owed, (float)(end - inside) - upper);
    owed = upper, owed_pixel = cell + 1, next = end;
  }
  if (owed != 0) append(list, owed_pixel, owed, next - inside);
}

typedef struct {
  Grid grid;
  long row_taps, roi_taps;  // how many there is room for
  long samples, aligned, is_quantized;
} AlignBinsPlan;

__kernel void roi_align_bins(__global const float* rois, __global const int* chosen,
                             __global const Level* levels, __global Origin* origins,
                             __global Bin* bins, __global Tap* taps, const AlignBinsPlan plan) {
  index_t k = get_global_id(0);
  const int number = take(&k, plan.grid.bins);
  if (k >= plan.grid.rois) return;
  const int level = plan.grid.last_level ? clamp(chosen[k], 0, (int)plan.grid.last_level) : 0;
  const Axis axis = axis_of(rois + 5 * k, levels, level, number, plan.grid);
  if (number == 0) origins[k] = axis.origin;
  const float shift = plan.aligned ? 0.5f : 0.0f, start = axis.first * axis.scale - shift;
  const float extent = (axis.last * axis.scale - shift) - start;
  Samples samples = {start, quotient(plan.aligned ? extent : fmax(extent, 1.0f), axis.bins), 0};
  if (axis.is_usable) samples.count = plan.samples ? (int)plan.samples : (int)ceil(samples.step);
  Bin bin = {0, 0, 0, 0};
  if (samples.count > 0) {
    const int limit = axis.is_row ? plan.row_taps : plan.roi_taps;
    bin.first_tap = axis.is_row ? 0 : plan.row_taps;
    for (int i = 1; i <= axis.bin; ++i) {  // leaves room for the bins before this one
      bin.first_tap = min(bin.first_tap + most_taps(samples, axis.length), limit);
      samples.start = start + (float)i * samples.step;
    }
    TapList list = {
        taps + k * plan.roi_taps, bin.first_tap, limit, samples.count, plan.is_quantized != 0, 0};
    append_samples(&list, samples, axis.length);
    bin.end_tap = list.end;
    if (bin.end_tap > bin.first_tap) {
      bin.begin = list.taps[bin.first_tap].pixel, bin.end = list.taps[bin.end_tap - 1].pixel + 1;
    }
  }
  bins[get_global_id(0)] = bin;
}
