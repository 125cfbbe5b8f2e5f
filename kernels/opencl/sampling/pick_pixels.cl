// Nearest-neighbour resizing. The table has the input column of each output column, and then the
// input row of each output row, up to a whole number of bands of STEPS rows.

#include "walk.cl"

typedef struct {
  Walk walk;
  long rows;
  Strides source, result;
} PickPlan;

__kernel void pick_pixels(__global const unit_t* source, __global const int* restrict table,
                          __global unit_t* result, const PickPlan plan) {
  if (get_global_id(0) >= plan.walk.items) return;
  const Place at = place_of(plan.walk, get_global_id(0));
  const index_t top = at.band * STEPS, column = table[at.column];
  __global const int* rows = table + (index_t)plan.walk.columns.value + top;
  unit_t units[STEPS];
  EACH (k, STEPS) units[k] = source[pixel_at(plan.source, at, rows[k], column)];
  EACH (k, STEPS) {
    if (top + k < (index_t)plan.rows)
      result[pixel_at(plan.result, at, top + k, at.column)] = units[k];
  }
}
