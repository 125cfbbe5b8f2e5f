// Put before every program. Kernels are OpenCL C 1.2: they take buffers, then one plan whose fields
// are all eight bytes wide, and they guard against the items that round up the last work-group.

// Bin edges must round as other back ends' do, so a multiply and an add fuse only by asking.
#pragma OPENCL FP_CONTRACT OFF

// 64-bit division is several times slower on GPUs, so only huge tensors pay for it.
#if WIDE_INDEX
typedef long index_t;
#else
typedef int index_t;
#endif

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

// Neighbouring items get neighbouring elements in either layout. An `n` past the batch is spare.
static inline Position position_of(Image image, index_t item) {
  Position at;
  if (image.c_stride == 1) at.c = take_axis(&item, image.c);
  at.x = take_axis(&item, image.w);
  at.y = take_axis(&item, image.h);
  if (image.c_stride != 1) at.c = take_axis(&item, image.c);
  at.n = item;
  return at;
}
