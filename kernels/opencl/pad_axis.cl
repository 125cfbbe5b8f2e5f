// One axis of a tensor and of the padded tensor around it.

enum { CONSTANT, REFLECT, SYMMETRIC, EDGE, WRAP };

typedef struct {
  Divisor count;  // of the positions that a launch visits
  long length, before, inner_stride, padded_stride;
} PadAxis;

static inline index_t period_of(int mode, index_t length) {
  return mode == WRAP ? length : mode == REFLECT ? 2 * length - 2 : 2 * length;
}
