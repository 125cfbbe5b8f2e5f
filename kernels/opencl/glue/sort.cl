// One pass of a stable merge sort. Rows are sorted in runs, and each `runs` of those become one:
// an item finds its element's place by searching the other runs.

typedef struct {
  long items, keys, runs;
  Divisor length, run;
} SortPlan;

// Whether the element at `a` goes before that at `b`. Each key has `items` numbers.
static inline bool is_before(__global const ulong* keys, index_t a, index_t b, SortPlan plan) {
  for (index_t key = 0; key < plan.keys; ++key, keys += plan.items) {
    if (keys[a] != keys[b]) return keys[a] < keys[b];
  }
  return a < b;
}

// `earlier` and `order` hold positions in a row. The first pass does not read `earlier`.
__kernel void merge_runs(__global const ulong* keys, __global const int* earlier,
                         __global int* order, const SortPlan plan) {
  const index_t item = get_global_id(0), length = plan.length.value, run = plan.run.value;
  if (item >= plan.items) return;
  const index_t row = divide(item, plan.length) * length, at = item - row;
  const index_t own = divide(at, plan.run), first = own - own % (index_t)plan.runs;
  const int mine = run == 1 ? at : earlier[item];
  index_t place = first * run + at - own * run;
  for (index_t other = first; other < first + plan.runs && other * run < length; ++other) {
    index_t low = other * run, high = other == own ? low : min(low + run, length);
    while (low < high) {
      const index_t middle = low + (high - low) / 2;
      if (is_before(keys, row + (run == 1 ? middle : earlier[row + middle]), row + mine, plan)) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    place += low - other * run;
  }
  order[row + place] = mine;
}
