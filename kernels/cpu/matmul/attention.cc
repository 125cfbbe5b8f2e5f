// Attention with a running softmax. An item takes a few strips of one head's queries past each
// block of keys in turn, and keeps for each query its largest score, its sum of exponentials and
// its weighted values. When a larger score comes, the other two are scaled down to suit it.
#include "kernels/cpu/matmul/attention.h"

namespace acl {
namespace {

struct AttentionPlan {
  AttentionShape shape;
  Index item_queries;
  DType q_type, k_type, v_type, result_type;
};

enum { kOutput = kScoreMask + 1, kStatistics };

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

class AttentionItem {
 public:
  AttentionItem(const AttentionPlan& plan, const Context& context, Arena& arena)
      : plan_(plan),
        shape_(plan.shape),
        context_(context),
        scorer_(shape_, false, context, arena),
        strip_size_((2 + shape_.features + shape_.value_features) * kStrip +
                    shape_.right_size(shape_.features, kStrip)),
        memory_(arena.take<float>(ceil_div(plan.item_queries, kStrip) * strip_size_)) {}

  void run(Index item) {
    const Index pieces = ceil_div(shape_.queries, plan_.item_queries), own_head = item / pieces;
    // The last queries first: under a causal mask they take longest.
    const Index first = (pieces - 1 - item % pieces) * plan_.item_queries;
    const Strips strips({first, std::min(shape_.queries, first + plan_.item_queries)});
    scorer_.select_head(own_head / shape_.heads, own_head % shape_.heads,
                        {plan_.q_type, plan_.k_type, plan_.v_type});
    for (Index i = 0; i < strips.count(); ++i)
      scorer_.pack_queries(strips[i], nullptr, strip(i).queries, strip(i).rounded);
    if (attend(strips, true) && !ignores_masked(strips)) attend(strips, false);
    for (Index i = 0; i < strips.count(); ++i) finish(strip(i), strips[i], own_head);
  }

 private:
  struct Strip {
    float *largest, *total, *sums, *queries;
    Word* rounded;  // the queries
  };

  Strip strip(Index index) const {
    float* first = memory_ + index * strip_size_;
    float* queries = first + (2 + shape_.value_features) * kStrip;
    return {first, first + kStrip, first + 2 * kStrip, queries,
            reinterpret_cast<Word*>(queries + shape_.features * kStrip)};
  }

  // Returns whether it skipped any masked tile.
  bool attend(const Strips& strips, bool may_skip) {
    for (Index i = 0; i < strips.count(); ++i) {
      std::fill_n(strip(i).largest, kStrip, kMinusInfinity);
      std::fill(strip(i).total, strip(i).queries, 0.f);
    }
    bool has_skipped = false;
    for_each_whole_chunk(
        {0, shape_.keys}, kBlock, shape_.arithmetic.whole_depth(), [&](Range keys) {
          for (Index i = 0; i < strips.count(); ++i) {
            const Range queries = strips[i];
            const Scorer::Attended attended = scorer_.find_attended(keys, queries);
            if (may_skip && attended == Scorer::kNoKey) {
              has_skipped = true;
              continue;
            }
            float* tile = scorer_.score(keys, queries, {strip(i).queries, kStrip, strip(i).rounded},
                                        attended);
            exponentiate(tile, keys.size(), queries.size(), strip(i));
            scorer_.multiply({scorer_.transposed(),
                              {tile, kStrip},
                              strip(i).sums,
                              kStrip,
                              shape_.value_features,
                              queries.size(),
                              keys.size(),
                              true});
          }
        });
    return has_skipped;
  }

  bool ignores_masked(const Strips& strips) const {
    for (Index i = 0; i < strips.count(); ++i) {
      const float* largest = strip(i).largest;
      if (!scorer_.ignores_masked(*std::min_element(largest, largest + strips[i].size())))
        return false;
    }
    return true;
  }

  void exponentiate(float* tile, Index keys, Index width, const Strip& strip) const {
    const Index features = shape_.value_features;
    for_each_vector_group(width, [&](Index first, auto vectors) ACL_LAMBDA {
      constexpr int kVectors = decltype(vectors)::value;
      const auto each = [&](float* rows, Index count, const auto& body) ACL_LAMBDA {
        for (float* row = rows + first; count > 0; --count, row += kStrip) {
          ACL_UNROLL
          for (int v = 0; v < kVectors; ++v) body(row + v * kLanes, v);
        }
      };
      Floats largest[kVectors], decay[kVectors], total[kVectors] = {};
      each(strip.largest, 1, [&](float* at, int v) ACL_LAMBDA { largest[v] = load<Floats>(at); });
      each(tile, keys, [&](float* at, int v) ACL_LAMBDA {
        const Floats score = load<Floats>(at);
        largest[v] = score > largest[v] ? score : largest[v];  // a NaN goes on into the total
      });
      each(strip.largest, 1, [&](float* at, int v) ACL_LAMBDA {
        const Floats before = load<Floats>(at);
        store(at, largest[v]);
        largest[v] = shift_for(largest[v]);
        decay[v] = exp_of_negative(before - largest[v]);
      });
      const auto raise = [&](const auto& exponential) ACL_LAMBDA {
        each(tile, keys, [&](float* at, int v) ACL_LAMBDA {
          const Floats power = exponential(load<Floats>(at) - largest[v]);
          store(at, power);
          total[v] += power;
        });
      };
      if (shape_.arithmetic.parts == 1) {  // which rounds them next
        raise([](Floats x) ACL_LAMBDA { return coarse_exp2(x * kLog2E); });
      } else {
        raise([](Floats x) ACL_LAMBDA { return exp_of_negative(x); });
      }
      each(strip.total, 1, [&](float* at, int v) ACL_LAMBDA {
        store(at, multiply_add(load<Floats>(at), decay[v], total[v]));
      });
      each(strip.sums, features,
           [&](float* at, int v) ACL_LAMBDA { store(at, load<Floats>(at) * decay[v]); });
    });
  }

  bool has_key(Index query) const {
    const Index keys = shape_.is_causal ? std::min(shape_.keys, query + 1) : shape_.keys;
    return scorer_.find_attended({0, keys}, {query, query + 1}) != Scorer::kNoKey;
  }

  void finish(const Strip& strip, Range queries, Index own_head) const {
    const Index features = shape_.value_features, count = queries.size();
    // Only a query without keys gets zeros, and not one whose scores are all minus infinity.
    for (Index i = 0; shape_.zeroes_masked && i < count; ++i) {
      if (strip.total[i] == 0 && has_key(queries.begin + i)) strip.total[i] = kNan;
    }
    for (Index lane = 0; lane < count; lane += kLanes) {
      Floats total = load<Floats>(strip.total + lane);
      if (shape_.zeroes_masked) total = total == 0 ? splat<Floats>(1) : total;
      const Floats share = 1 / total;
      for (float* at = strip.sums + lane; at < strip.queries; at += kStrip)
        store(at, load<Floats>(at) * share);
    }
    const Index token = own_head / shape_.heads * shape_.queries + queries.begin;
    const Index stride = shape_.heads * features,
                first = token * stride + own_head % shape_.heads * features;
    if (plan_.result_type == kFloat32) {
      transpose_matrix(buffer<float>(context_, kOutput) + first, stride, strip.sums, kStrip,
                       features, count);
    } else {
      float* rows = scorer_.spare_rows();
      transpose_matrix(rows, features, strip.sums, kStrip, features, count);
      for (Index i = 0; i < count; ++i, rows += features) {
        for_each_vector(features, [&](Index at, Index lanes) ACL_LAMBDA {
          store_floats(kBfloat16, context_.buffers[kOutput], first + i * stride + at,
                       load_first<Floats>(rows + at, lanes), lanes);
        });
      }
    }
    if (float* statistics = buffer<float>(context_, kStatistics)) {
      statistics += own_head * 2 * shape_.queries + queries.begin;
      std::copy_n(strip.largest, count, statistics);
      std::copy_n(strip.total, count, statistics + shape_.queries);
    }
  }

  const AttentionPlan& plan_;
  const AttentionShape& shape_;
  const Context& context_;
  Scorer scorer_;
  Index strip_size_;
  float* memory_;
};

// Buffers: q; k; v; bias; mask; result; statistics, if they are saved.
void attention(const AttentionPlan& plan, Context& context) {
  const AttentionShape& shape = plan.shape;
  const Index pieces = ceil_div(shape.queries, plan.item_queries);
  run_attention_items<AttentionItem>(plan, context, shape.samples() * shape.heads * pieces);
}
ACL_KERNEL(attention);

}  // namespace
}  // namespace acl
