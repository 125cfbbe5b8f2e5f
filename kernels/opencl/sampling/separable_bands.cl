// A separable reduction with windows of moderate size. An item has ROWS outputs, one above the
// other. It reduces each input row that they need once, and adds that to those of them that use it.
// The loads of TAPS columns of DEPTH rows are in flight together.

#include "reduction.cl"

// A band has a run of entries, in steps of DEPTH. Each is an input row with its ROWS weights, and a
// weight whose bits are all zero is not a tap.
typedef struct {
  Reduction reduction;
  AxisTaps columns;
  long rows, first_entries, entry_rows, entry_weights;
} BandsPlan;

__kernel UNPACKED_LOADS void separable_bands(__global const STORED(SOURCE) * source,
                                             __global const int* restrict table,
                                             __global STORED(RESULT) * result,
                                             const BandsPlan plan) {
  if (get_global_id(0) >= plan.reduction.walk.items) return;
  const Strides strides = plan.reduction.source;
  const Place at = first_lane_of(plan.reduction.walk, get_global_id(0));
  const Lanes lanes = lanes_of(strides, at, plan.reduction.images);
  const int count = table[(int)plan.columns.count + at.column];
  const index_t left = pixel_at(strides, at, 0, table[(int)plan.columns.first + at.column]);
  const int begin = table[(index_t)plan.first_entries + at.band];
  const int end = count == 0 ? begin : table[(index_t)plan.first_entries + at.band + 1];

  Total totals[ROWS][LANES];
  EACH (r, ROWS)
    EACH (l, LANES) totals[r][l] = nothing();
  for (index_t entry = begin; entry < end; entry += DEPTH) {
    index_t lines[DEPTH];
    Total across[DEPTH][LANES];
    EACH (d, DEPTH) {
      lines[d] = left + table[(index_t)plan.entry_rows + entry + d] * (index_t)strides.row;
      EACH (l, LANES) across[d][l] = nothing();
    }
#pragma unroll 1
    for (int tap = 0; tap < count; tap += TAPS) {
      source_t packs[DEPTH][TAPS];
      int weights[TAPS];
      EACH (k, TAPS) {
        const int column = min(tap + k, count - 1);
        weights[k] = weight_of(table, plan.columns, at.column, column);
        EACH (d, DEPTH) {
          packs[d][k] = load_source(source, lines[d] + column * (index_t)strides.column, lanes);
        }
      }
      EACH (k, TAPS) {
        if (REPEATS_ARE_HARMLESS || k == 0 || tap + k < count) {
          EACH (d, DEPTH)
            EACH (l, LANES) {
              across[d][l] = accumulate(across[d][l], term_of(packs[d][k].lane[l]), weights[k]);
            }
        }
      }
    }
    EACH (d, DEPTH) {
      uint weights[ROWS];
      load_words(weights,
                 (__global const uint*)table + (index_t)plan.entry_weights + (entry + d) * ROWS,
                 ROWS);
      EACH (r, ROWS) {
        if (weights[r])
          EACH (l, LANES) totals[r][l] = accumulate(totals[r][l], across[d][l], weights[r]);
      }
    }
  }
  EACH (r, ROWS) {
    const index_t row = at.band * ROWS + r;
    if (row < (index_t)plan.rows) finish(source, result, plan.reduction, at, row, totals[r]);
  }
}
