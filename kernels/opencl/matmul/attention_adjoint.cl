// The gradients of attention, from weights that are computed again block by block.
//
// With weights p and the result's cotangent g, the scores' gradient is p (g . v - g . result). The
// gradient of q sums keys with those as weights, that of k sums queries, and that of v sums g with
// p. Each is a launch of its own, whose rows are the tokens that it writes, so no two work-groups
// add to the same value.
#include "attention_blocks.cl"

typedef struct {
  Batch batch;
  Divisor queries;
  long features, zeroes_masked;
  Matrices result, cotangent, statistics, summaries;
} SummaryPlan;

// What the scores of a query share: .x is taken off them, .y scales their exponentials, and .z is
// g . result.
__kernel void summarize_queries(__global const STORED(X) * restrict result,
                                __global const STORED(X) * restrict cotangent,
                                __global const float* statistics, __global float4* summaries,
                                const SummaryPlan plan) {
  index_t number = get_global_id(0);
  const index_t query = take(&number, plan.queries);
  const Member member = take_member(&number, plan.batch);
  if (number > 0) return;
  result += element_at(plan.result, member, query, 0);
  cotangent += element_at(plan.cotangent, member, query, 0);
  float product = 0;
#pragma unroll 4
  for (index_t feature = 0; feature < (index_t)plan.features; feature += 4) {
    float a[4], b[4];
    read_features(a, result + feature, (index_t)plan.features - feature);
    read_features(b, cotangent + feature, (index_t)plan.features - feature);
    EACH (k, 4) product = multiply_add(a[k], b[k], product);
  }
  const float total = statistics[element_at(plan.statistics, member, query, 1)];
  float4 summary;
  summary.x = shift_for(statistics[element_at(plan.statistics, member, query, 0)]);
  summary.y = plan.zeroes_masked && total == 0 ? 1 : 1 / total;
  summary.z = product, summary.w = 0;
  summaries[element_at(plan.summaries, member, query, 0)] = summary;
}

typedef struct {
  Scores scores;
  Matrices own_values, other_values;  // g and v, in the order of the rows and columns
  Matrices summaries, bias_gradient;  // with an entry for each score
  long value_features, repeats;       // a key head repeats for each query head that it serves
  long is_of_values, writes_bias;
  float factor;
} GradientPlan;

static inline float weight_of(float score, float4 summary) {
  return exp(score - summary.x) * summary.y;
}

// Whether the item has anything to add or to write for a block. Masked keys have no gradient, but
// their values have one if they have a weight.
static inline bool has_work(uint attended, __global const float4* summaries, Block block,
                            GradientPlan plan) {
  if (attended || plan.writes_bias) return true;
  bool has_weight = false;
  if (plan.is_of_values) {
    EACH (j, ITEM_COLUMNS) {
      const float4 summary = summaries[entry_at(plan.summaries, block, j, plan.scores)];
      has_weight |= weight_of(plan.scores.masked_score, summary) != 0;
    }
  }
  return has_weight;
}

__kernel void GROUP_OF(ITEMS)
    attention_gradient(__global const STORED(X) * restrict own,
                       __global const STORED(X) * restrict other,
                       __global const STORED(X) * restrict own_values,
                       __global const STORED(X) * restrict other_values,
                       __global const STORED(X) * restrict summed, __global const float* bias,
                       __global const uchar* mask, __global const float4* restrict summaries,
                       __global float* bias_gradient, __global STORED(X) * result,
                       const GradientPlan plan) {
  SHARED float4 tiles[TILE_QUADS];
  SHARED int vote;
  Block block = first_block(plan.scores);
  float sums[ITEM_ROWS * ITEM_WIDTH];
  EACH (i, ITEM_ROWS * ITEM_WIDTH) sums[i] = 0;

  for (; block.member.repeat < (index_t)plan.repeats; ++block.member.repeat) {
    for (block.column = 0; block.column < (index_t)plan.scores.columns; block.column += COLUMNS) {
      const uint attended = find_attended(mask, block, plan.scores);
#if MASKED
      if (!is_true_for_any(has_work(attended, summaries, block, plan), &vote)) continue;
#endif
      // Both products are one loop, since PoCL 3.1's optimiser crashes on two in a row.
      float values[SCORES], changes[SCORES] = {0};
#pragma unroll 1
      for (int second = 0; second < 2; ++second) {
        const index_t value_features = plan.is_of_values ? 0 : plan.value_features;
        EACH (s, SCORES) values[s] = changes[s];
        multiply_tokens(changes, second ? own_values : own,
                        second ? plan.own_values : plan.scores.own, second ? other_values : other,
                        second ? plan.other_values : plan.scores.other,
                        second ? value_features : plan.scores.features, block, plan.scores, tiles);
      }
      finish_scores(values, attended, bias, block, plan.scores);
      EACH (s, SCORES) {
        const float4 summary = summaries[entry_at(plan.summaries, block, s, plan.scores)];
        const float weight = weight_of(values[s], summary);
        const float change = attended >> s & 1 ? weight * (changes[s] - summary.z) : 0;
        const bool exists = column_of(block, s % ITEM_COLUMNS) < (index_t)plan.scores.columns;
        values[s] = !exists ? 0 : plan.is_of_values ? weight : change;
      }
      if (plan.writes_bias && block.feature == 0) {
        EACH (s, SCORES) {
          const index_t row = row_of(block, s / ITEM_COLUMNS);
          const index_t column = column_of(block, s % ITEM_COLUMNS);
          if (row < (index_t)plan.scores.rows && column < (index_t)plan.scores.columns) {
            bias_gradient[element_at(plan.bias_gradient, block.member, row, column)] = values[s];
          }
        }
      }
      add_weighted(sums, values, summed, block, plan.scores, tiles);
    }
  }
  block.member.repeat = 0;
  EACH (i, ITEM_ROWS) store_row(result, sums, plan.factor, i, block, plan.scores);
}
