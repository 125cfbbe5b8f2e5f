// How positions outside a tensor are filled.

enum { CONSTANT, REFLECT, SYMMETRIC, EDGE, WRAP };

static inline index_t period_of(int mode, index_t length) {
  return mode == WRAP ? length : mode == REFLECT ? 2 * length - 2 : 2 * length;
}
