// The derivatives of max pooling, given a CODE for each window that says where its first maximum
// is: `1 + row * pitch + column` from the window's first pixel inside the image, or zero if it has
// none.

#include "image_lanes.cl"

DEFINE_LANES(values, STORED(DTYPE))
DEFINE_LANES(codes, STORED(CODE))

typedef struct {
  long inputs, outputs, window, before;
  Divisor stride;
} Sweep;

typedef struct {
  Walk walk;
  long images;
  Strides large, small;  // the codes are laid out like the pooled values
  Sweep rows, columns;
  Divisor pitch;
  long band_windows;  // for max_pool_rolling_adjoint
} DerivativePlan;

static inline index_t first_input(Sweep sweep, index_t output) {
  return max(output * (index_t)sweep.stride.value - (index_t)sweep.before, (index_t)0);
}

// The windows that hold an input are those from `first_window` to `last_window`.
static inline index_t first_window(Sweep sweep, index_t input) {
  const index_t past = input + (index_t)sweep.before - (index_t)sweep.window;
  return past < 0 ? 0 : divide(past, sweep.stride) + 1;
}

static inline index_t last_window(Sweep sweep, index_t input) {
  return min(divide(input + (index_t)sweep.before, sweep.stride), (index_t)sweep.outputs - 1);
}
