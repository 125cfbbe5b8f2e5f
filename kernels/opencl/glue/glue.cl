// The work between operators: a formula that is stored (`map`), reduced or scattered.
//
// backends/gpu/glue/programs.py defines the formula. SOURCES declares its buffers, LOADS reads
// those that can be read LANES elements at a time, and TERMS computes VALUE for one `lane`.

#include "formula.cl"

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

typedef struct {
  long items;
  Inputs inputs;
  long count;  // of the updates that each item makes, in order
} ScatterPlan;

#define LARGEST_GROUP 128  // of `reduce`

#define PACK(dtype) PASTE(pack_, dtype)
#define PACK_OF(dtype)                                    \
  typedef struct ALIGNED(LANES * sizeof(STORED(dtype))) { \
    STORED(dtype) lanes[LANES];                           \
  } pack_##dtype;

PACK_OF(FLOAT32)
PACK_OF(FLOAT16)
PACK_OF(BFLOAT16)
PACK_OF(INT64)
PACK_OF(UINT64)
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

#define NUMBER(type, i) BITS_AS(type)(plan.inputs.numbers[i])

#ifdef PLACE

// PLACE is how much further on each VALUE goes, or is negative if it goes nowhere.
__kernel void scatter(SOURCES __global STORED(RESULT) * result, const ScatterPlan plan) {
  const index_t item = get_global_id(0), lane = 0;
  if (item >= plan.items) return;
  for (index_t step = 0; step < plan.count; ++step) {
    LOCATE(item * (index_t)plan.count + step)
    TERMS
    if (PLACE < 0) continue;
    __global STORED(RESULT)* target = result + at[ACCESSES - 1] + PLACE;
#if ATOMIC
    union {
      uint bits;
      STORED(RESULT) value;
    } seen, next;
    seen.value = *target;
    for (bool is_done = false; !is_done;) {
      next.value = UPDATE(seen.value, VALUE);
      const uint found = atomic_cmpxchg((__global uint*)target, seen.bits, next.bits);
      is_done = found == seen.bits, seen.bits = found;
    }
#else
    *target = NARROW(RESULT)(UPDATE(WIDEN(RESULT)(*target), VALUE));
#endif
  }
}

#elif !defined(COMBINE)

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
