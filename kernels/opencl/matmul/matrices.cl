// Batches of strided matrices, which products and attention both work on.
#include "quads.cl"

#define BATCH_AXES 3  // of one launch, fastest first; Python loops over any further ones

typedef struct {
  Divisor lengths[BATCH_AXES];
} Batch;

// Steps count elements. `repeat` is the step along a further axis, which a kernel sums over.
typedef struct {
  long offset, batch[BATCH_AXES], row, column, repeat;
} Matrices;

// One member of a batch.
typedef struct {
  index_t along[BATCH_AXES], repeat;
} Member;

// Takes the member off an item's number.
static inline Member take_member(index_t* number, Batch batch) {
  Member member;
  EACH (axis, BATCH_AXES) member.along[axis] = take(number, batch.lengths[axis]);
  member.repeat = 0;
  return member;
}

static inline index_t element_at(Matrices matrices, Member member, index_t row, index_t column) {
  index_t at = (index_t)matrices.offset + member.repeat * (index_t)matrices.repeat;
  EACH (axis, BATCH_AXES) at += member.along[axis] * (index_t)matrices.batch[axis];
  return at + row * (index_t)matrices.row + column * (index_t)matrices.column;
}

// An item's place in a grid, and which grid of the work-group that is.
typedef struct {
  int down, across, team;
} Seat;

// Neighbouring items form blocks of 4 by 8, which read few different values of local memory. They
// zigzag, since NVIDIA's GPUs serve a quad twice as fast if items that are 1 or 2 apart share it.
static inline Seat seat_of(uint item, uint down, uint across) {
  const uint wide = across < 8 ? across : 8, block = item / (4 * wide);
  Seat seat;
  seat.across = item / 2 % wide + block % (across / wide) * wide;
  seat.down = item % 2 + item / (2 * wide) % 2 * 2 + block / (across / wide) % (down / 4) * 4;
  seat.team = item / (down * across);
  return seat;
}
