// Moves the operands of products four adjacent values at a time: a quad. It takes one access if it
// `is_whole`, which says that every quad is aligned and complete. With QUANTIZED, sums are
// integers.

#if QUANTIZED
typedef int value_t;
typedef int4 value4_t;
#undef multiply_add
#define multiply_add(a, b, c) ((a) * (b) + (c))
#else
typedef float value_t;
typedef float4 value4_t;
#endif

#define QUAD(dtype) PASTE(quad_, dtype)
typedef float4 quad_FLOAT32;
typedef ushort4 quad_FLOAT16;
typedef ushort4 quad_BFLOAT16;
typedef int4 quad_INT32;
typedef uchar4 quad_UINT8;

// Defines a function that reads `count` values, or four if there are more, and zeros after them.
#define DEFINE_READ(name, dtype, is_whole)                                                   \
  static inline void name(value_t* to, __global const STORED(dtype) * from, index_t count) { \
    to[0] = to[1] = to[2] = to[3] = 0;                                                       \
    if (!is_whole) {                                                                         \
      if (count > 0) to[0] = WIDEN(dtype)(from[0]);                                          \
      if (count > 1) to[1] = WIDEN(dtype)(from[1]);                                          \
      if (count > 2) to[2] = WIDEN(dtype)(from[2]);                                          \
      if (count > 3) to[3] = WIDEN(dtype)(from[3]);                                          \
    } else if (count > 0) {                                                                  \
      const QUAD(dtype) quad = *(__global const QUAD(dtype)*)from;                           \
      to[0] = WIDEN(dtype)(quad.x), to[1] = WIDEN(dtype)(quad.y);                            \
      to[2] = WIDEN(dtype)(quad.z), to[3] = WIDEN(dtype)(quad.w);                            \
    }                                                                                        \
  }

// Defines a function that writes `count` stored values, or four if there are more. It needs one.
#define DEFINE_WRITE(name, dtype, is_whole)                                        \
  static inline void name(__global STORED(dtype) * to, const STORED(dtype) * from, \
                          index_t count) {                                         \
    if (is_whole) {                                                                \
      QUAD(dtype) quad;                                                            \
      quad.x = from[0], quad.y = from[1], quad.z = from[2], quad.w = from[3];      \
      *(__global QUAD(dtype)*)to = quad;                                           \
    } else {                                                                       \
      EACH (i, 4) {                                                                \
        if (i < count) to[i] = from[i];                                            \
      }                                                                            \
    }                                                                              \
  }

static inline value4_t as_quad(const value_t* values) {
  value4_t quad;
  quad.x = values[0], quad.y = values[1], quad.z = values[2], quad.w = values[3];
  return quad;
}

static inline void from_quad(value_t* values, value4_t quad) {
  values[0] = quad.x, values[1] = quad.y, values[2] = quad.z, values[3] = quad.w;
}
