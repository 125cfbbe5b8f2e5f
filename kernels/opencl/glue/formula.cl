// What formulas read, and the functions that backends/gpu/glue/spellings.py names.

// Walks over a buffer, or just counts. A map's last one is that of its result.
typedef struct {
  long offset, strides[RANK];
} Access;

// What the formula reads.
typedef struct {
  Divisor lengths[RANK];
  Access accesses[ACCESSES];
  long numbers[NUMBERS];  // each in its low bits
} Inputs;

#define BITS_AS_float(bits) as_float((uint)(bits))
#define BITS_AS_int(bits) (int)(bits)
#define BITS_AS_uint(bits) (uint)(bits)
#define BITS_AS_long(bits) (long)(bits)
#define BITS_AS_ulong(bits) (ulong)(bits)
#define BITS_AS(type) PASTE(BITS_AS_, type)

// Declares `at`: where each access is at the element with this number.
#define LOCATE(number)                                                             \
  index_t at[ACCESSES], rest = number;                                             \
  EACH (i, ACCESSES) at[i] = plan.inputs.accesses[i].offset;                       \
  _Pragma("unroll") for (int axis = RANK - 1; axis >= 0; --axis) {                 \
    const index_t position = axis ? take(&rest, plan.inputs.lengths[axis]) : rest; \
    EACH (i, ACCESSES) {                                                           \
      at[i] += position * (index_t)plan.inputs.accesses[i].strides[axis];          \
    }                                                                              \
  }

static inline int saturated(float x, int lowest, int highest) {
  return isnan(x) ? 0 : x <= (float)lowest ? lowest : x >= (float)highest ? highest : (int)x;
}

static inline uint saturated_uint(float x) {
  return x >= 4294967296.0f ? ~0u : x > 0 ? (uint)x : 0u;
}

static inline long saturated_long(float x) {
  const long highest = ~0ul >> 1;
  return isnan(x)               ? 0
         : x <= -(float)highest ? -highest - 1
         : x >= (float)highest  ? highest
                                : (long)x;
}

static inline ulong saturated_ulong(float x) {
  return x >= (float)~0ul ? ~0ul : x > 0 ? (ulong)x : 0ul;
}

// The block cipher Threefry-2x32 of Salmon et al., with 20 rounds. `a` is the result's low half.
static inline ulong threefry(uint first_key, uint second_key, uint a, uint b) {
  const uint keys[3] = {first_key, second_key, first_key ^ second_key ^ 0x1BD11BDA};
  const int turns[8] = {13, 15, 26, 6, 17, 29, 16, 24};
  a += keys[0], b += keys[1];
  EACH (group, 5) {
    EACH (i, 4) {
      const int turn = turns[group % 2 * 4 + i];
      a += b, b = (b << turn | b >> (32 - turn)) ^ a;
    }
    a += keys[(group + 1) % 3], b += keys[(group + 2) % 3] + group + 1;
  }
  return (ulong)b << 32 | a;
}
