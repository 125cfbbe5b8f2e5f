// Replaces each byte by its entry in a table of 256. An item does UNIT_BYTES of them.

typedef struct {
  long items;
} LookupPlan;

__kernel void lookup(__global const unit_t* source, __global const uchar* table,
                     __global unit_t* result, const LookupPlan plan) {
  if (get_global_id(0) >= plan.items) return;
  union {
    unit_t unit;
    uchar bytes[UNIT_BYTES];
  } value;
  value.unit = source[get_global_id(0)];
  EACH (i, UNIT_BYTES) value.bytes[i] = table[value.bytes[i]];
  result[get_global_id(0)] = value.unit;
}
