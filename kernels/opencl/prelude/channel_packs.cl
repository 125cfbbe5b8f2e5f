// For kernels whose items each take PACK channels of one pixel, of type ELEMENT.

typedef struct ALIGNED(PACK * sizeof(ELEMENT)) {
  ELEMENT at[PACK];
} Pack;

// An offset for each channel.
typedef struct ALIGNED(PACK * sizeof(index_t)) {
  index_t at[PACK];
} Places;

// The order of the items, fastest first. `lanes` packs make a block of channels, and the blocks
// past `blocks` come after all the images.
typedef struct {
  Divisor lanes, w, h, blocks, n;
} Walk;

// A position past the last channel is spare.
static inline Position walk_to(Walk walk, index_t item) {
  Position at;
  const index_t lane = take(&item, walk.lanes);
  at.x = take(&item, walk.w);
  at.y = take(&item, walk.h);
  const index_t block = take(&item, walk.blocks);
  at.n = take(&item, walk.n);
  at.c = ((item * (index_t)walk.blocks.value + block) * (index_t)walk.lanes.value + lane) * PACK;
  return at;
}

static inline Pack load_pack(__global const ELEMENT* first) { return *(__global const Pack*)first; }

// To a dense image of either layout.
static inline void store_pack(__global ELEMENT* elements, Image image, Position at, Pack pack) {
  elements += offset_of(image, at.n, at.y, at.x, at.c);
  if (image.c_stride == 1) {
    *(__global Pack*)elements = pack;
  } else {
    EACH (i, PACK) elements[i * (index_t)image.c_stride] = pack.at[i];
  }
}
