// Attention with a running softmax: whenever a query meets a larger score, what it has summed so
// far is scaled down to match. The rows are queries, and the columns keys.
#include "attention_blocks.cl"

typedef struct {
  Scores scores;
  Matrices statistics;  // a query's largest score, and in the next column its sum of exponentials
  long saves, zeroes_masked;
} AttentionPlan;

#define UNDERFLOW -104.0f  // the exponential of anything lower is zero

// Lets the ACROSS items that share each row see one value from every one of them.
static inline void publish(__local float4* board, const float* values, Block block) {
  EACH (i, ITEM_ROWS) {
    ((__local float*)board)[(block.seat.down + i * DOWN) * ACROSS + block.seat.across] = values[i];
  }
  barrier(CLK_LOCAL_MEM_FENCE);
}

static inline void read_published(float* values, __local const float4* board, int i, Block block) {
  EACH (j, ACROSS / 4) {
    from_quad(values + 4 * j, board[(block.seat.down + i * DOWN) * (ACROSS / 4) + j]);
  }
}

// An item's rows, over the keys so far. `total` covers only the item's own columns.
typedef struct {
  float largest[ITEM_ROWS], total[ITEM_ROWS], sums[ITEM_ROWS * ITEM_WIDTH];
} Running;

// Turns a block's scores into weights. A NaN is never the largest, but it spoils the total.
static inline void weigh(float* values, Running* running, Block block, Scores scores,
                         __local float4* board) {
  float own[ITEM_ROWS];
  EACH (i, ITEM_ROWS) {
    own[i] = running->largest[i];
    EACH (j, ITEM_COLUMNS) {
      float* value = values + i * ITEM_COLUMNS + j;
      *value = column_of(block, j) < (index_t)scores.columns ? *value : -INFINITY;
      own[i] = fmax(own[i], *value);
    }
  }
  publish(board, own, block);
  EACH (i, ITEM_ROWS) {
    float all[ACROSS];
    read_published(all, board, i, block);
    EACH (j, ACROSS - 1) all[0] = fmax(all[0], all[j + 1]);
    const float shift = shift_for(all[0]), shrink = exp(running->largest[i] - shift);
    running->largest[i] = all[0];
    running->total[i] *= shrink;
    EACH (j, ITEM_WIDTH) running->sums[i * ITEM_WIDTH + j] *= shrink;
    EACH (j, ITEM_COLUMNS) {
      values[i * ITEM_COLUMNS + j] = exp(values[i * ITEM_COLUMNS + j] - shift);
      running->total[i] += values[i * ITEM_COLUMNS + j];
    }
  }
}

static inline bool has_key(__global const uchar* mask, index_t query, Block block, Scores scores) {
  if (!scores.has_mask || query >= (index_t)scores.rows) return true;
  const index_t keys = scores.is_causal ? min((index_t)scores.columns, query + 1) : scores.columns;
  for (index_t key = 0; key < keys; ++key) {
    if (mask[element_at(scores.mask, block.member, query, key)]) return true;
  }
  return false;
}

__kernel void GROUP_OF(ITEMS)
    attend(__global const STORED(X) * restrict q, __global const STORED(X) * restrict k,
           __global const STORED(X) * restrict v, __global const float* bias,
           __global const uchar* mask, __global float* statistics, __global STORED(X) * result,
           const AttentionPlan plan) {
  SHARED float4 tiles[TILE_QUADS], board[ROWS * ACROSS / 4];
  SHARED int vote;
  Block block = first_block(plan.scores);
  Running running;
  EACH (i, ITEM_ROWS) running.largest[i] = -INFINITY, running.total[i] = 0;
  EACH (i, ITEM_ROWS * ITEM_WIDTH) running.sums[i] = 0;

  // The first pass skips the blocks that are wholly masked. A second takes just those, if some
  // query has found nothing that outweighs a masked score.
  for (int pass = 0, passes = 1; pass < passes; ++pass) {
    index_t end = plan.scores.columns;
    if (MASKED && plan.scores.is_causal && pass == 0) end = min(end, block.row + ROWS);
    for (block.column = 0; block.column < end; block.column += COLUMNS) {
      const uint attended = find_attended(mask, block, plan.scores);
#if MASKED
      if (is_true_for_any(attended, &vote) == pass) continue;
#endif
      float values[SCORES];
      multiply_tokens(values, q, plan.scores.own, k, plan.scores.other, plan.scores.features, block,
                      plan.scores, tiles);
      finish_scores(values, attended, bias, block, plan.scores);
      weigh(values, &running, block, plan.scores, board);
      add_weighted(running.sums, values, v, block, plan.scores, tiles);
    }
#if MASKED
    bool is_weak = false;
    EACH (i, ITEM_ROWS) is_weak |= plan.scores.masked_score - running.largest[i] > UNDERFLOW;
    passes = 1 + is_true_for_any(is_weak, &vote);
#endif
  }

  publish(board, running.total, block);
  EACH (i, ITEM_ROWS) {
    float all[ACROSS];
    read_published(all, board, i, block);
    EACH (j, ACROSS - 1) all[0] += all[j + 1];
    const index_t row = row_of(block, i);
    float total = all[0];
    // Only a query without keys gets zeros, and not one whose scores are all minus infinity.
    if (plan.zeroes_masked && total == 0 && has_key(mask, row, block, plan.scores)) total = NAN;
    const float factor = plan.zeroes_masked && total == 0 ? 1 : 1 / total;
    store_row(result, running.sums, factor, i, block, plan.scores);
    if (plan.saves && block.feature == 0 && block.seat.across == 0 && row < plan.scores.rows) {
      statistics[element_at(plan.statistics, block.member, row, 0)] = running.largest[i];
      statistics[element_at(plan.statistics, block.member, row, 1)] = total;
    }
  }
}
