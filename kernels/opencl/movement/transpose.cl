// Transposes a stack of matrices. A group reads a square tile along its rows into local memory, and
// writes it along its columns.

typedef struct {
  long rows, columns;
  Divisor tile_columns, tile_rows;
} TransposePlan;

#define STEPS (TILE * TILE / GROUP)

__kernel GROUP_OF(GROUP) void transpose(__global const unit_t* restrict source,
                                        __global unit_t* restrict result,
                                        const TransposePlan plan) {
  // The spare word puts the units of a column into different banks.
  SHARED unit_t tile[TILE][TILE + 4 / UNIT_BYTES];
  const index_t rows = plan.rows, columns = plan.columns;
  index_t matrix = get_group_id(0);
  const index_t left = take(&matrix, plan.tile_columns) * TILE;
  const index_t top = take(&matrix, plan.tile_rows) * TILE;
  const index_t start = matrix * rows * columns;
  unit_t units[STEPS];
  EACH (k, STEPS) {
    const uint cell = get_local_id(0) + k * GROUP;
    const index_t y = min(top + (index_t)(cell / TILE), rows - 1);
    units[k] = source[start + y * columns + min(left + (index_t)(cell % TILE), columns - 1)];
  }
  EACH (k, STEPS) {
    const uint cell = get_local_id(0) + k * GROUP;
    tile[cell / TILE][cell % TILE] = units[k];
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  EACH (k, STEPS) {
    const uint cell = get_local_id(0) + k * GROUP;
    const index_t x = left + cell / TILE, y = top + cell % TILE;
    if (x < columns && y < rows) result[start + x * rows + y] = tile[cell % TILE][cell / TILE];
  }
}
