// Where the bins of each roi lie. Both axes are treated alike, the rows before the columns.

typedef struct {
  Image features;
  float scale;
  long zero_point;
} Level;

// Which image a roi is in. An unusable one has image 0, and empty bins.
typedef struct ALIGNED(8) {
  int level, image;
} Origin;

// The pixels of a bin along one axis, and for roi_align its part of the roi's taps.
typedef struct ALIGNED(16) {
  int begin, end, first_tap, end_tap;
} Bin;

// Bilinear sampling and averaging are separable, so along an axis a bin is a list of pixels with
// weights other than zero, by rising pixel. For a quantized image the weights are whole numbers.
typedef struct ALIGNED(8) {
  int pixel;
  float weight;
} Tap;

#define WEIGHT_BITS 15

// The bins of one roi that read one row or column, and the first two's weights for it.
typedef struct ALIGNED(16) {
  int begin, end;
  float first_weight, second_weight;
} Readers;

static inline float weight_in(Bin bin, __global const Tap* taps, int pixel) {
  for (int low = bin.first_tap, high = bin.end_tap; low < high;) {
    const int middle = low + (high - low) / 2;
    const Tap tap = taps[middle];
    if (tap.pixel == pixel) return tap.weight;
    if (tap.pixel < pixel) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return 0;
}
