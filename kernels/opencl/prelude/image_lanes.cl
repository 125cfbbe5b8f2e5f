// A walk whose lanes are adjacent channels if PACKED, and otherwise successive images.

#include "lanes.cl"
#include "walk.cl"

static inline Place first_lane_of(Walk walk, index_t item) {
  Place at = place_of(walk, item);
  if (!PACKED) at.image *= LANES;
  return at;
}

static inline Lanes lanes_of(Strides strides, Place at, long images) {
  const Lanes lanes = {(index_t)strides.image,
                       (int)min((index_t)images - 1 - at.image, (index_t)(LANES - 1))};
  return lanes;
}
