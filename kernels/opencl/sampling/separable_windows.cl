// A separable reduction with large windows, or few. Several workers in a group share out the taps
// of one output, TAPS at a time, and then merge their totals pairwise.

#include "reduction.cl"

typedef struct {
  Reduction reduction;
  AxisTaps rows, columns;
  Divisor width;             // the most taps in a row of a window
  Divisor workers, spacing;  // powers of two: an output's items, and how far apart they are
} WindowsPlan;

__kernel GROUP_OF(GROUP) void separable_windows(__global const STORED(SOURCE) * source,
                                                __global const int* restrict table,
                                                __global STORED(RESULT) * result,
                                                const WindowsPlan plan) {
  SHARED Total shared[LANES][GROUP];
  const int own = get_local_id(0), workers = plan.workers.value, spacing = plan.spacing.value;
  index_t rest = own;
  const int within = take(&rest, plan.spacing), worker = take(&rest, plan.workers);
  const index_t item = get_group_id(0) * divide(GROUP, plan.workers) + rest * spacing + within;
  const bool is_spare = item >= plan.reduction.walk.items;

  const Strides strides = plan.reduction.source;
  const Place at = first_lane_of(plan.reduction.walk, is_spare ? 0 : item);
  const Lanes lanes = lanes_of(strides, at, plan.reduction.images);
  const index_t height = table[(int)plan.rows.count + at.band];
  const index_t width = table[(index_t)plan.columns.count + at.column];
  const index_t corner = pixel_at(strides, at, table[(int)plan.rows.first + at.band],
                                  table[(index_t)plan.columns.first + at.column]);
  const index_t taps = is_spare || width == 0 ? 0 : height * (index_t)plan.width.value;

  Total totals[LANES];
  EACH (l, LANES) totals[l] = nothing();
#pragma unroll 1
  for (index_t tap = worker; tap < taps; tap += TAPS * workers) {
    source_t packs[TAPS];
    int down[TAPS], across[TAPS];
    bool is_tap[TAPS];
    EACH (k, TAPS) {
      index_t y = tap + k * workers, x = take(&y, plan.width);
      is_tap[k] = y < height && x < width;
      y = min(y, height - 1), x = min(x, width - 1);
      packs[k] = load_source(
          source, corner + y * (index_t)strides.row + x * (index_t)strides.column, lanes);
      down[k] = weight_of(table, plan.rows, at.band, y);
      across[k] = weight_of(table, plan.columns, at.column, x);
    }
    EACH (k, TAPS) {
      if (is_tap[k])
        EACH (l, LANES) {
          const Total weighed = accumulate(nothing(), term_of(packs[k].lane[l]), across[k]);
          totals[l] = accumulate(totals[l], weighed, down[k]);
        }
    }
  }

  EACH (l, LANES) shared[l][own] = totals[l];
  for (int left = workers / 2; left > 0; left /= 2) {
    barrier(CLK_LOCAL_MEM_FENCE);
    if (worker < left) {
      EACH (l, LANES) shared[l][own] = merge(shared[l][own], shared[l][own + left * spacing]);
    }
  }
  if (worker == 0 && !is_spare) {
    EACH (l, LANES) totals[l] = shared[l][own];
    finish(source, result, plan.reduction, at, at.band, totals);
  }
}
