// Gives each work-item a column of a band of rows, in a batch of images of either layout.
// Neighbouring items get neighbouring addresses, and an item works out its place only once.

typedef struct {
  long offset, image, plane, row, column, channel;
} Strides;

// Interleaved images have one plane, and planar ones have one channel.
typedef struct {
  long items;
  Divisor channels, columns, bands, planes;
} Walk;

typedef struct {
  index_t image, plane, band, column, channel;
} Place;

static inline Place place_of(Walk walk, index_t item) {
  Place at;
  at.channel = take(&item, walk.channels);
  at.column = take(&item, walk.columns);
  at.band = take(&item, walk.bands);
  at.plane = take(&item, walk.planes);
  at.image = item;
  return at;
}

// The offset of the place's image and channel, at any row and column.
static inline index_t pixel_at(Strides strides, Place at, index_t row, index_t column) {
  return (index_t)strides.offset + at.image * (index_t)strides.image +
         at.plane * (index_t)strides.plane + row * (index_t)strides.row +
         column * (index_t)strides.column + at.channel * (index_t)strides.channel;
}
