// Stores any short formula, which it reads from the plan, so that small work needs no build of its
// own. backends/gpu/glue/interpreter.py defines OPERATIONS, with a CASE for each.

#include "formula.cl"

// Each term has a byte for its operation, and then one for each operand's term. A load's first
// operand is instead its access, and a number's is its place.
enum { NUMBER, COUNT, LOAD_1, LOAD_4, LOAD_8, FIRST_CASE };

typedef struct {
  long items;
  Inputs inputs;
  long count, terms[TERMS], result_bytes;
} InterpreterPlan;

#define AS_BITS_float(value) as_uint(value)
#define AS_BITS_int(value) (value)
#define AS_BITS_uint(value) (value)
#define AS_BITS_long(value) (value)
#define AS_BITS_ulong(value) (value)
#define OPERAND(type, i) BITS_AS(type)(values[term >> 8 * (i + 1) & 255])
#define CASE(number, type, expression)          \
  case FIRST_CASE + number:                     \
    value = AS_BITS_##type((type)(expression)); \
    break;

// A load with an index has it as its second operand, plus one.
__kernel void interpret(__global const uchar* source0, __global const uchar* source1,
                        __global const uchar* source2, __global const uchar* source3,
                        __global const uchar* source4, __global const uchar* source5,
                        __global uchar* result, const InterpreterPlan plan) {
  const index_t item = get_global_id(0);
  if (item >= plan.items) return;
  LOCATE(item)
  ulong values[TERMS], value = 0;
  for (int i = 0; i < plan.count; ++i) {
    const long term = plan.terms[i];
    const int operation = term & 255, first = term >> 8 & 255, second = term >> 16 & 255;
    if (operation == NUMBER) {
      value = plan.inputs.numbers[first];
    } else if (operation < FIRST_CASE) {
      __global const uchar* from = first < 3   ? first < 1   ? source0
                                                 : first < 2 ? source1
                                                             : source2
                                   : first < 4 ? source3
                                   : first < 5 ? source4
                                               : source5;
      index_t place = second ? (int)values[second - 1] : 0;
      EACH (access, ACCESSES - 1) place += access == first ? at[access] : 0;
      value = operation == COUNT    ? (ulong)place
              : operation == LOAD_1 ? from[place]
              : operation == LOAD_4 ? ((__global const uint*)from)[place]
                                    : ((__global const ulong*)from)[place];
    } else {
      switch (operation) { OPERATIONS }
    }
    values[i] = value;
  }
  const index_t place = at[ACCESSES - 1];
  if (plan.result_bytes == 1) result[place] = (uchar)value;
  if (plan.result_bytes == 4) ((__global uint*)result)[place] = (uint)value;
  if (plan.result_bytes == 8) ((__global ulong*)result)[place] = value;
}
