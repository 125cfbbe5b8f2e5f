// What attention and its gradients share. A work-group owns ROWS tokens of one head, and meets the
// other side's tokens COLUMNS at a time. Such a block of scores lives in the items' registers. It
// is made by `multiply_tokens`, and then weighs the other side's features in `add_weighted`.
//
// Features pass through local memory SLICE at a time, and a work-group sums WIDTH of them. X names
// the dtype, QUADS says that four features can be moved at once, and MASKED that some scores may
// be.
#include "matrices.cl"

#define ACROSS 8
#define DOWN (ROWS / ITEM_ROWS)
#define ITEMS (ACROSS * DOWN)
#define ITEM_COLUMNS (COLUMNS / ACROSS)
#define SCORES \
  (ITEM_ROWS * ITEM_COLUMNS)  // of an item; at most 32, since a word has a bit for each
#define ITEM_WIDTH (WIDTH / ACROSS)

// In quads. The spare ones spread neighbouring rows over the banks.
#define PITCH (SLICE / 4 + 1)
#define WEIGHT_PITCH (COLUMNS / 4 + 2)
#define OWN_QUADS (ROWS * (PITCH > WEIGHT_PITCH ? PITCH : WEIGHT_PITCH))
#define TILE_QUADS (OWN_QUADS + COLUMNS * PITCH)

// The scores of one head, with a row for each of the tokens that work-groups own.
typedef struct {
  Batch batch;
  Divisor pieces, row_blocks;  // a piece is WIDTH of the result's features
  long rows, columns, features, result_features;
  Matrices own, other;  // whose products the scores are
  Matrices bias, mask, summed, result;
  long has_bias, has_mask, is_causal, rows_are_keys;
  float scale, masked_score;
} Scores;

DEFINE_READ(read_features, X, QUADS)
DEFINE_WRITE(write_features, X, QUADS)

// What an item works on. Its scores are DOWN rows and ACROSS columns apart.
typedef struct {
  Member member;
  index_t row, column, feature;  // the first of the work-group's block, and of its piece
  Seat seat;
  uint item;
} Block;

// The last queries come first, since they have the most work if the attention is causal.
static inline Block first_block(Scores scores) {
  index_t number = get_group_id(0);
  Block block;
  block.feature = take(&number, scores.pieces) * WIDTH;
  const index_t down = take(&number, scores.row_blocks);
  block.row = (scores.rows_are_keys ? down : (index_t)scores.row_blocks.value - 1 - down) * ROWS;
  block.column = 0;
  block.member = take_member(&number, scores.batch);
  block.item = get_local_id(0);
  block.seat = seat_of(block.item, DOWN, ACROSS);
  return block;
}

static inline index_t row_of(Block block, int i) { return block.row + block.seat.down + i * DOWN; }

static inline index_t column_of(Block block, int j) {
  return block.column + block.seat.across + j * ACROSS;
}

// Where an array has its entry for a score. One beyond the edge has the entry of the nearest.
static inline index_t entry_at(Matrices array, Block block, int score, Scores scores) {
  const index_t row = min(row_of(block, score / ITEM_COLUMNS), (index_t)scores.rows - 1);
  const index_t column = min(column_of(block, score % ITEM_COLUMNS), (index_t)scores.columns - 1);
  return element_at(array, block.member, row, column);
}

// A bit for each of the item's scores, which is set unless the score is masked.
static inline uint find_attended(__global const uchar* mask, Block block, Scores scores) {
  uint attended = ~0u >> (32 - SCORES);
  if (MASKED && scores.is_causal) {
    EACH (s, SCORES) {
      const index_t lead = row_of(block, s / ITEM_COLUMNS) - column_of(block, s % ITEM_COLUMNS);
      attended &= ~((uint)((scores.rows_are_keys ? -lead : lead) < 0) << s);
    }
  }
  if (MASKED && scores.has_mask) {
    EACH (s, SCORES) attended &= ~((uint)!mask[entry_at(scores.mask, block, s, scores)] << s);
  }
  return attended;
}

// Whether it is true for any item of the work-group.
static inline bool is_true_for_any(bool is_true, __local int* vote) {
  if (get_local_id(0) == 0) *vote = 0;
  barrier(CLK_LOCAL_MEM_FENCE);
  if (is_true) *vote = 1;
  barrier(CLK_LOCAL_MEM_FENCE);
  const bool answer = *vote;
  barrier(CLK_LOCAL_MEM_FENCE);
  return answer;
}

// Copies a slice of the features of `lines` tokens, with zeros beyond the `tokens` and `features`
// that are left.
static inline void copy_slice(__local float4* tile, int lines, __global const STORED(X) * from,
                              index_t stride, index_t tokens, index_t features, uint item) {
  const int quad = item % (SLICE / 4), top = item / (SLICE / 4), apart = ITEMS / (SLICE / 4);
  float values[(ROWS > COLUMNS ? ROWS : COLUMNS) * SLICE / 4 / ITEMS][4];
  EACH (i, lines / apart) {
    const int line = top + i * apart;
    read_features(values[i], from + (line * stride + 4 * quad),
                  line < tokens ? features - 4 * quad : 0);
  }
  EACH (i, lines / apart) tile[(top + i * apart) * PITCH + quad] = as_quad(values[i]);
}

// The products of the block's rows in `own` with its columns in `other`.
static inline void multiply_tokens(float* products, __global const STORED(X) * own, Matrices own_at,
                                   __global const STORED(X) * other, Matrices other_at,
                                   index_t features, Block block, Scores scores,
                                   __local float4* tiles) {
  EACH (s, SCORES) products[s] = 0;
  for (index_t first = 0; first < features; first += SLICE) {
    copy_slice(tiles, ROWS, own + (element_at(own_at, block.member, block.row, 0) + first),
               own_at.row, (index_t)scores.rows - block.row, features - first, block.item);
    copy_slice(tiles + OWN_QUADS, COLUMNS,
               other + (element_at(other_at, block.member, block.column, 0) + first), other_at.row,
               (index_t)scores.columns - block.column, features - first, block.item);
    barrier(CLK_LOCAL_MEM_FENCE);
    const int pairs = (min(features - first, (index_t)SLICE) + 7) / 8;
#pragma unroll 1
    for (int pair = 0; pair < pairs; ++pair) {
      EACH (turn, 2) {
        const int quad = 2 * pair + turn;
        float a[ITEM_ROWS][4], b[ITEM_COLUMNS][4];
        EACH (i, ITEM_ROWS) from_quad(a[i], tiles[(block.seat.down + i * DOWN) * PITCH + quad]);
        EACH (j, ITEM_COLUMNS) {
          from_quad(b[j], tiles[OWN_QUADS + (block.seat.across + j * ACROSS) * PITCH + quad]);
        }
        EACH (k, 4) {
          EACH (s, SCORES) {
            products[s] = multiply_add(a[s / ITEM_COLUMNS][k], b[s % ITEM_COLUMNS][k], products[s]);
          }
        }
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }
}

// Turns products into what the softmax takes.
static inline void finish_scores(float* values, uint attended, __global const float* bias,
                                 Block block, Scores scores) {
  EACH (s, SCORES) values[s] *= scores.scale;
  if (scores.has_bias) {
    EACH (s, SCORES) values[s] += bias[entry_at(scores.bias, block, s, scores)];
  }
  EACH (s, SCORES) values[s] = attended >> s & 1 ? values[s] : scores.masked_score;
}

// What is taken off a query's scores before their exponentials, given the largest of them.
static inline float shift_for(float largest) { return largest == -INFINITY ? 0 : largest; }

// Adds to each row's `sums` the features that the block's columns have in `summed`, each times its
// weight. An item has every eighth quad of them.
static inline void add_weighted(float* sums, const float* weights,
                                __global const STORED(X) * summed, Block block, Scores scores,
                                __local float4* tiles) {
  EACH (s, SCORES) {
    __local float4* row = tiles + (block.seat.down + s / ITEM_COLUMNS * DOWN) * WEIGHT_PITCH;
    ((__local float*)row)[block.seat.across + s % ITEM_COLUMNS * ACROSS] = weights[s];
  }
  const index_t columns = (index_t)scores.columns - block.column;
  const int pairs = (min(columns, (index_t)COLUMNS) + 7) / 8;
  EACH (slice, WIDTH / SLICE) {
    const index_t first = block.feature + slice * SLICE;
    copy_slice(tiles + OWN_QUADS, COLUMNS,
               summed + (element_at(scores.summed, block.member, block.column, 0) + first),
               scores.summed.row, columns, (index_t)scores.result_features - first, block.item);
    barrier(CLK_LOCAL_MEM_FENCE);
#pragma unroll 1
    for (int pair = 0; pair < pairs; ++pair) {
      EACH (turn, 2) {
        const int quad = 2 * pair + turn;
        float a[ITEM_ROWS][4], b[SLICE / ACROSS];
        EACH (i, ITEM_ROWS) {
          from_quad(a[i], tiles[(block.seat.down + i * DOWN) * WEIGHT_PITCH + quad]);
        }
        EACH (k, 4) {
          __local const float4* line = tiles + OWN_QUADS + (4 * quad + k) * PITCH;
          EACH (j, SLICE / ACROSS / 4) from_quad(b + 4 * j, line[block.seat.across + j * ACROSS]);
          EACH (i, ITEM_ROWS) {
            float* row = sums + i * ITEM_WIDTH + slice * (SLICE / ACROSS);
            EACH (j, SLICE / ACROSS) row[j] = multiply_add(a[i][k], b[j], row[j]);
          }
        }
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }
}

// Stores the sums of one of the item's rows, times a factor.
static inline void store_row(__global STORED(X) * result, const float* sums, float factor, int i,
                             Block block, Scores scores) {
  const index_t row = row_of(block, i);
  EACH (j, ITEM_WIDTH / 4) {
    const index_t feature = block.feature + 4 * (block.seat.across + j * ACROSS);
    const index_t count = (index_t)scores.result_features - feature;
    STORED(X) values[4];
    EACH (k, 4) values[k] = NARROW(X)(sums[i * ITEM_WIDTH + 4 * j + k] * factor);
    if (row < (index_t)scores.rows && count > 0) {
      write_features(result + (element_at(scores.result, block.member, row, 0) + feature), values,
                     count);
    }
  }
}
