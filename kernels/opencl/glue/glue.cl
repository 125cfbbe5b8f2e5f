// The work between operators: a formula that is either stored (`map`) or reduced (`reduce`).
//
// backends/gpu/glue/kernels.py defines the formula. SOURCES declares its buffers, LOADS reads
// those that can be read LANES elements at a time, and TERMS computes VALUE for one `lane`.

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

typedef struct {
  long items;
  Inputs inputs;
} MapPlan;

typedef struct {
  long items;
  Inputs inputs;
  Divisor outputs;
  // Each output combines `count` elements, in parts of `run`. A `team` of items, `apart` from each
  // other in their work-group, shares one part.
  long count, run, team, apart;
  long identity;
} ReducePlan;

#define LARGEST_GROUP 128  // of `reduce`

#define PACK(dtype) PASTE(pack_, dtype)
#define PACK_OF(dtype)                                    \
  typedef struct ALIGNED(LANES * sizeof(STORED(dtype))) { \
    STORED(dtype) lanes[LANES];                           \
  } pack_##dtype;

PACK_OF(FLOAT32)
PACK_OF(FLOAT16)
PACK_OF(BFLOAT16)
PACK_OF(INT32)
PACK_OF(UINT32)
PACK_OF(INT16)
PACK_OF(UINT16)
PACK_OF(INT8)
PACK_OF(UINT8)
PACK_OF(BOOL)

#define SOURCE(dtype, i) __global const STORED(dtype)*restrict source##i,
#define LOAD(dtype, i) \
  const PACK(dtype) pack##i = *(__global const PACK(dtype)*)(source##i + at[i]);
#define AT(i) (at[i] + lane * (index_t)plan.inputs.accesses[i].strides[RANK - 1])

#define BITS_AS_float(bits) as_float((uint)(bits))
#define BITS_AS_int(bits) (int)(bits)
#define BITS_AS_uint(bits) (uint)(bits)
#define BITS_AS(type) PASTE(BITS_AS_, type)
#define NUMBER(type, i) BITS_AS(type)(plan.inputs.numbers[i])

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

static inline uint saturated_unsigned(float x) {
  return x >= 4294967296.0f ? ~0u : x > 0 ? (uint)x : 0u;
}

static inline int shifted_with_sign(uint x, uint amount, uint bits) {
  return (int)(x << (32 - bits)) >> (32 - bits + (amount < bits ? amount : bits - 1));
}

#ifndef COMBINE

__kernel void map(SOURCES __global STORED(RESULT) * restrict result, const MapPlan plan) {
  const index_t item = get_global_id(0);
  if (item >= plan.items) return;
  LOCATE(item * LANES)
  LOADS
  PACK(RESULT) pack;
  EACH (lane, LANES) {
    TERMS
    pack.lanes[lane] = NARROW(RESULT)(VALUE);
  }
  *(__global PACK(RESULT)*)(result + at[ACCESSES - 1]) = pack;
}

#else

// The reduced axes come last. The result has a row of outputs for each part.
__kernel void reduce(SOURCES __global STORED(RESULT) * restrict result, const ReducePlan plan) {
  SHARED TOTAL partial[LARGEST_GROUP];
  const int me = get_local_id(0), team = plan.team, apart = plan.apart, lane = 0;
  const int member = me / apart % team, row = apart == 1 ? me / team : me % apart;
  const index_t slot = (index_t)get_group_id(0) * ((int)get_local_size(0) / team) + row;
  TOTAL total = BITS_AS(TOTAL)(plan.identity);
  if (slot < plan.items) {
    index_t part = slot;
    const index_t first = take(&part, plan.outputs) * (index_t)plan.count;
    const index_t end = min((part + 1) * (index_t)plan.run, (index_t)plan.count);
    for (index_t step = part * (index_t)plan.run + member; step < end; step += team) {
      LOCATE(first + step)
      TERMS
      total = COMBINE(total, VALUE);
    }
  }
  partial[me] = total;
  for (int others = team / 2; others > 0; others /= 2) {
    barrier(CLK_LOCAL_MEM_FENCE);
    if (member < others) partial[me] = COMBINE(partial[me], partial[me + others * apart]);
  }
  if (member == 0 && slot < plan.items) result[slot] = NARROW(RESULT)(partial[me]);
}

#endif
