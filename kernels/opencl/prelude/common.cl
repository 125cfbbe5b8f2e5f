// Put before every program, after its language's prelude. Kernels take buffers, then one struct
// called `plan`, which Python fills by name. They guard against the items that round up the last
// group.
//
// They are written in the part of OpenCL C 1.2 that prelude_cuda.cl can give a meaning: vectors are
// only loaded, stored and taken apart by .x, .y, .z and .w.

// 64-bit division is several times slower on GPUs, so only huge tensors pay for it.
#if WIDE_INDEX
typedef long index_t;
typedef ulong unsigned_index_t;
#else
typedef int index_t;
typedef uint unsigned_index_t;
#endif

// Follows `struct`, so that one access moves the whole of it.
#define ALIGNED(bytes) __attribute__((aligned(bytes)))

// A loop of fixed length that is unrolled, so that the arrays which it indexes stay in registers.
#define EACH(index, count) _Pragma("unroll") for (int index = 0; index < (count); ++index)

// What a data-movement kernel moves at once.
#if UNIT_BYTES == 16
typedef uint4 unit_t;
#elif UNIT_BYTES == 8
typedef ulong unit_t;
#elif UNIT_BYTES == 4
typedef uint unit_t;
#elif UNIT_BYTES == 2
typedef ushort unit_t;
#else
typedef uchar unit_t;
#endif

typedef struct {
  ulong low, high;
} Fill;

static inline unit_t fill_unit(Fill fill) {
#if UNIT_BYTES == 16
  unit_t unit;
  unit.x = (uint)fill.low, unit.y = (uint)(fill.low >> 32);
  unit.z = (uint)fill.high, unit.w = (uint)(fill.high >> 32);
  return unit;
#else
  return (unit_t)fill.low;
#endif
}

// A dtype is named by a macro whose value is FLOAT32, INT8 and so on. With one called X, STORED(X)
// is its type in memory, WIDEN(X) makes that a float or an int, and NARROW(X) rounds it back.
#define PASTE(a, b) a##b
#define STORED(dtype) PASTE(stored_, dtype)
#define WIDEN(dtype) PASTE(widen_, dtype)
#define NARROW(dtype) PASTE(narrow_, dtype)

#define EXACT_DTYPE(dtype, stored, wide)                           \
  typedef stored stored_##dtype;                                   \
  static inline wide widen_##dtype(stored value) { return value; } \
  static inline stored narrow_##dtype(wide value) { return (stored)value; }

EXACT_DTYPE(FLOAT32, float, float)
EXACT_DTYPE(INT64, long, long)
EXACT_DTYPE(UINT64, ulong, ulong)
EXACT_DTYPE(INT32, int, int)
EXACT_DTYPE(UINT32, uint, uint)
EXACT_DTYPE(INT16, short, int)
EXACT_DTYPE(UINT16, ushort, int)
EXACT_DTYPE(INT8, schar, int)
EXACT_DTYPE(UINT8, uchar, int)
EXACT_DTYPE(BOOL, uchar, int)

typedef ushort stored_FLOAT16;  // the prelude converts it
typedef ushort stored_BFLOAT16;

static inline float widen_BFLOAT16(ushort bits) { return as_float((uint)bits << 16); }

static inline ushort narrow_BFLOAT16(float value) {
  const uint bits = as_uint(value);
  return isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// Division by a number that is known when the plan is made; `divisor` in Python fills it in.
typedef struct {
  long value, magic, shift;
} Divisor;

// For a number that is not negative.
static inline index_t divide(index_t number, Divisor by) {
#if WIDE_INDEX
  return number / by.value;
#else
  return (mul_hi((uint)number, (uint)by.magic) + (uint)number) >> (int)by.shift;
#endif
}

// Takes the fastest-varying coordinate off an item's number.
static inline index_t take(index_t* item, Divisor length) {
  const index_t rest = divide(*item, length), coordinate = *item - rest * (index_t)length.value;
  *item = rest;
  return coordinate;
}

// A strided batch of images.
typedef struct {
  long offset, n, h, w, c, n_stride, h_stride, w_stride, c_stride;
} Image;

typedef struct {
  index_t n, y, x, c;
} Position;

static inline index_t offset_of(Image image, index_t n, index_t y, index_t x, index_t c) {
  return (index_t)image.offset + n * (index_t)image.n_stride + y * (index_t)image.h_stride +
         x * (index_t)image.w_stride + c * (index_t)image.c_stride;
}

// Takes the fastest-varying coordinate, of an axis of `length`, off an item's number.
static inline index_t take_axis(index_t* item, long length) {
  const index_t rest = *item / (index_t)length, coordinate = *item - rest * (index_t)length;
  *item = rest;
  return coordinate;
}
