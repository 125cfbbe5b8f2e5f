// An item computes LANES values side by side, which share all their index arithmetic. If PACKED,
// they are adjacent in memory and offsets count whole packs. Otherwise they are `stride` apart, and
// those after `last` do not exist.

typedef struct {
  index_t stride;
  int last;
} Lanes;

// Moves 4, 8 or a multiple of 16 bytes, which are aligned to that.
static inline void load_words(uint* words, __global const uint* from, int count) {
  if (count == 1) words[0] = *from;
  if (count == 2) {
    const uint2 pair = *(__global const uint2*)from;
    words[0] = pair.x, words[1] = pair.y;
  }
  EACH (i, count / 4) {
    const uint4 quad = ((__global const uint4*)from)[i];
    words[4 * i] = quad.x, words[4 * i + 1] = quad.y;
    words[4 * i + 2] = quad.z, words[4 * i + 3] = quad.w;
  }
}

static inline void store_words(__global uint* to, const uint* words, int count) {
  if (count == 1) *to = words[0];
  if (count == 2) {
    uint2 pair;
    pair.x = words[0], pair.y = words[1];
    *(__global uint2*)to = pair;
  }
  EACH (i, count / 4) {
    uint4 quad;
    quad.x = words[4 * i], quad.y = words[4 * i + 1];
    quad.z = words[4 * i + 2], quad.w = words[4 * i + 3];
    ((__global uint4*)to)[i] = quad;
  }
}

// Defines `name_t`, which holds the lanes as they are stored, with `load_name` and `store_name`.
#if PACKED
#define DEFINE_LANES(name, type)                                                               \
  typedef union {                                                                              \
    uint words[sizeof(type) * LANES / 4];                                                      \
    type lane[LANES];                                                                          \
  } name##_t;                                                                                  \
  static inline name##_t load_##name(__global const type* from, index_t at, Lanes lanes) {     \
    name##_t pack;                                                                             \
    load_words(pack.words, (__global const uint*)(from + at * LANES), sizeof(pack) / 4);       \
    return pack;                                                                               \
  }                                                                                            \
  static inline void store_##name(__global type* to, index_t at, Lanes lanes, name##_t pack) { \
    store_words((__global uint*)(to + at * LANES), pack.words, sizeof(pack) / 4);              \
  }
#else
#define DEFINE_LANES(name, type)                                                               \
  typedef struct {                                                                             \
    type lane[LANES];                                                                          \
  } name##_t;                                                                                  \
  static inline name##_t load_##name(__global const type* from, index_t at, Lanes lanes) {     \
    name##_t pack;                                                                             \
    EACH (l, LANES) pack.lane[l] = from[at + min(l, lanes.last) * lanes.stride];               \
    return pack;                                                                               \
  }                                                                                            \
  static inline void store_##name(__global type* to, index_t at, Lanes lanes, name##_t pack) { \
    EACH (l, LANES)                                                                            \
      if (l <= lanes.last) to[at + l * lanes.stride] = pack.lane[l];                           \
  }
#endif
