// The work between operators: a formula that is stored (`map`), reduced or scattered.
//
// backends/gpu/glue/programs.py defines the formula. SOURCES declares its buffers, LOADS reads
// those that can be read LANES elements at a time, and TERMS computes one `lane`. RESULTS(F)
// applies F to the number, the dtype and the value of each result.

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

#if DOUBLES
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
EXACT_DTYPE(FLOAT64, double, double)
PACK_OF(FLOAT64)
#define BITS_AS_double(bits) as_double(bits)
#endif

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

#define PARAMETER(i, dtype, value) __global STORED(dtype)*restrict result##i,
#define DECLARE(i, dtype, value) PACK(dtype) made##i;
#define KEEP(i, dtype, value) made##i.lanes[lane] = NARROW(dtype)(value);
#define STORE(i, dtype, value) *(__global PACK(dtype)*)(result##i + at[ACCESSES - 1]) = made##i;

__kernel void map(SOURCES RESULTS(PARAMETER) const MapPlan plan) {
  const index_t item = get_global_id(0);
  if (item >= plan.items) return;
  LOCATE(item * LANES)
  LOADS
  RESULTS(DECLARE)
  EACH (lane, LANES) {
    TERMS
    RESULTS(KEEP)
  }
  RESULTS(STORE)
}

#else

// The lanes belong to WIDTH outputs: each to its own, or all to one.
#define TOTALS (RESULT_COUNT * WIDTH)
#define OWN(i) totals[i * WIDTH + lane % WIDTH]
#define PARAMETER(i, dtype, value) __global STORED(RESULT)*restrict result##i,
#define ADD(i, dtype, value) OWN(i) = COMBINE(OWN(i), value);
#define STORE(i, dtype, value) \
  result##i[slot * WIDTH + lane] = NARROW(RESULT)(partial[(i * WIDTH + lane) * LARGEST_GROUP + me]);

// The reduced axes come last, except for the lanes. A result has a row of outputs for each part.
__kernel void reduce(SOURCES RESULTS(PARAMETER) const ReducePlan plan) {
  SHARED TOTAL partial[TOTALS * LARGEST_GROUP];
  const int me = get_local_id(0), team = plan.team, apart = plan.apart;
  const int member = me / apart % team, row = apart == 1 ? me / team : me % apart;
  const index_t slot = (index_t)get_group_id(0) * ((int)get_local_size(0) / team) + row;
  TOTAL totals[TOTALS];
  EACH (i, TOTALS) totals[i] = BITS_AS(TOTAL)(plan.identity);
  if (slot < plan.items) {
    index_t part = slot;
    const index_t first = take(&part, plan.outputs) * (index_t)plan.count;
    const index_t end = min((part + 1) * (index_t)plan.run, (index_t)plan.count);
#pragma unroll 4
    for (index_t step = part * (index_t)plan.run + member; step < end; step += team) {
      LOCATE((first + step) * LANES)
      LOADS
      EACH (lane, LANES) {
        TERMS
        RESULTS(ADD)
      }
    }
  }
  EACH (i, TOTALS) partial[i * LARGEST_GROUP + me] = totals[i];
  for (int others = team / 2; others > 0; others /= 2) {
    barrier(CLK_LOCAL_MEM_FENCE);
    if (member < others) {
      EACH (i, TOTALS) {
        __local TOTAL* own = partial + i * LARGEST_GROUP + me;
        *own = COMBINE(*own, own[others * apart]);
      }
    }
  }
  if (member == 0 && slot < plan.items) {
    EACH (lane, WIDTH) {
      RESULTS(STORE)
    }
  }
}

#endif
