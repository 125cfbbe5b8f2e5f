// Attention's gradients. Each tile of weights is computed again from the saved statistics, and then
// adds to all of them. An item takes a *part* of one head's queries, and has sums of its own for
// the keys and the values, so that no two threads add to one place.
#include "kernels/cpu/matmul/attention.h"

namespace acl {
namespace {

struct AttentionAdjointPlan {
  AttentionShape shape;
  HeadStrides result, statistics, cotangent;
  Index parts, chunk_queries;  // chunks are dealt out to the parts in turn
};

enum {
  kResult = kScoreMask + 1,
  kStatistics,
  kCotangent,
  kQueryGradient,
  kKeySums,
  kValueSums,
  kBiasGradient
};

class AdjointItem {
 public:
  AdjointItem(const AttentionAdjointPlan& plan, const Context& context, Arena& arena)
      : plan_(plan),
        shape_(plan.shape),
        context_(context),
        scorer_(shape_, true, context, arena),
        key_pitch_(round_up(shape_.features, kLanes)),
        value_pitch_(round_up(shape_.value_features, kLanes)),
        strip_size_(measure_strip()),
        memory_(arena.take<Byte>(ceil_div(plan.chunk_queries, kStrip) * strip_size_)),
        changes_(arena.take<float>(kBlock * kStrip)) {}

  void run(Index item) {
    const Index sources = shape_.heads * plan_.parts;
    sample_ = item / sources, head_ = item % sources / plan_.parts;
    scorer_.select_head(sample_, head_, {kFloat32, kFloat32, kFloat32});
    const Index first_row = sample_ * shape_.keys * sources + item % sources;
    key_sums_ = zeroed_sums(kKeySums, first_row, sources, key_pitch_);
    value_sums_ = zeroed_sums(kValueSums, first_row, sources, value_pitch_);
    const Index chunk = plan_.chunk_queries;
    for (Index first = item % plan_.parts * chunk; first < shape_.queries;
         first += plan_.parts * chunk) {
      run_chunk(Strips({first, std::min(shape_.queries, first + chunk)}));
    }
  }

 private:
  struct Strip {
    float *largest, *share, *mean_change;                       // a value for each query
    float *query_rows, *cotangent_rows;                         // a row for each query
    float *query_columns, *cotangent_columns, *query_gradient;  // a row for each feature
    Word *rounded_query_rows, *rounded_cotangent_rows, *rounded_query_columns,
        *rounded_cotangent_columns;
  };

  struct Sums {
    float* data;  // null if the gradient is not wanted
    Index stride;
  };

  Strip take_strip(Arena& arena) const {
    const auto rows = [&](Index count) { return arena.take<float>(count * kStrip); };
    const auto rounded = [&](Index depth, Index columns) {
      return arena.take<Word>(shape_.right_size(depth, columns));
    };
    return {rows(1),
            rows(1),
            rows(1),
            rows(key_pitch_),
            rows(value_pitch_),
            rows(key_pitch_),
            rows(value_pitch_),
            rows(key_pitch_),
            rounded(kStrip, key_pitch_),
            rounded(kStrip, value_pitch_),
            rounded(key_pitch_, kStrip),
            rounded(value_pitch_, kStrip)};
  }

  Index measure_strip() const {
    Arena sizing(nullptr);
    take_strip(sizing);
    return sizing.used();
  }

  Strip strip(Index index) const {
    Arena arena(memory_ + index * strip_size_);
    return take_strip(arena);
  }

  Sums zeroed_sums(int index, Index first_row, Index sources, Index pitch) const {
    float* data = buffer<float>(context_, index);
    if (!data) return {};
    const Sums sums = {data + first_row * pitch, sources * pitch};
    for (Index key = 0; key < shape_.keys; ++key)
      std::fill_n(sums.data + key * sums.stride, pitch, 0.f);
    return sums;
  }

  void run_chunk(const Strips& strips) {
    for (Index i = 0; i < strips.count(); ++i) prepare(strip(i), strips[i]);
    for_each_whole_chunk({0, shape_.keys}, kBlock, shape_.arithmetic.whole_depth(),
                         [&](Range keys) {
                           for (Index i = 0; i < strips.count(); ++i)
                             run_tile(keys, strips[i], strip(i));
                         });
    float* gradient = buffer<float>(context_, kQueryGradient);
    for (Index i = 0; gradient && i < strips.count(); ++i) {
      float* sums = strip(i).query_gradient;
      const float scale = shape_.scale;
      for (Index at = 0; at < shape_.features * kStrip; at += kLanes)
        store(sums + at, load<Floats>(sums + at) * scale);
      const Index token = sample_ * shape_.queries + strips[i].begin;
      transpose_matrix(gradient + (token * shape_.heads + head_) * shape_.features,
                       shape_.heads * shape_.features, sums, kStrip, shape_.features,
                       strips[i].size());
    }
  }

  RightFactor query_rows(const Strip& strip) const {
    return {strip.query_rows, key_pitch_, strip.rounded_query_rows};
  }
  RightFactor cotangent_rows(const Strip& strip) const {
    return {strip.cotangent_rows, value_pitch_, strip.rounded_cotangent_rows};
  }

  void prepare(const Strip& strip, Range queries) {
    const auto origin = [&](int index, const HeadStrides& strides) {
      return scorer_.origin<float>(index, strides, sample_, head_);
    };
    const float* statistics = origin(kStatistics, plan_.statistics) + queries.begin;
    const float* result = origin(kResult, plan_.result) + queries.begin * plan_.result.row;
    const Index features = shape_.value_features;
    scorer_.pack_queries(queries, strip.query_rows, strip.query_columns,
                         strip.rounded_query_columns);
    scorer_.pack_strip(scorer_.rows_of(kCotangent, plan_.cotangent, kFloat32, sample_, head_),
                       queries, features, 1, strip.cotangent_rows, strip.cotangent_columns,
                       strip.rounded_cotangent_columns);
    scorer_.multiply.round(query_rows(strip), queries.size(), key_pitch_);
    scorer_.multiply.round(cotangent_rows(strip), queries.size(), value_pitch_);
    std::fill_n(strip.largest, 3 * kStrip, 0.f);
    std::fill_n(strip.query_gradient, shape_.features * kStrip, 0.f);
    for (Index i = 0; i < queries.size(); ++i, result += plan_.result.row) {
      const float total = statistics[shape_.queries + i];
      strip.largest[i] = statistics[i];
      strip.share[i] = shape_.zeroes_masked && total == 0 ? 1 : 1 / total;
      Floats sum = {};
      for_each_vector(features, [&](Index at, Index lanes) ACL_LAMBDA {
        const Floats change = load<Floats>(strip.cotangent_rows + i * value_pitch_ + at);
        sum = multiply_add(load_first<Floats>(result + at, lanes), change, sum);
      });
      fold<1>(&sum, kAdd);
      strip.mean_change[i] = sum[0];
    }
  }

  void run_tile(Range keys, Range queries, const Strip& strip) {
    const Index rows = keys.size(), width = queries.size();
    const Scorer::Attended attended = scorer_.find_attended(keys, queries);
    if (attended == Scorer::kNoKey && ignores_masked(strip, width)) {
      for (Index i = 0; context_.buffers[kBiasGradient] && i < width; ++i)
        std::fill_n(bias_gradient(queries.begin + i, keys.begin), rows, 0.f);
      return;
    }
    float* weights = scorer_.score(
        keys, queries, {strip.query_columns, kStrip, strip.rounded_query_columns}, attended);
    scorer_.multiply({scorer_.values(),
                      {strip.cotangent_columns, kStrip, strip.rounded_cotangent_columns},
                      changes_,
                      kStrip,
                      rows,
                      width,
                      shape_.value_features,
                      false,
                      true});
    differentiate_softmax(weights, rows, width, strip);
    if (attended != Scorer::kAllKeys) scorer_.replace_masked(changes_, keys, queries, 0);

    add_to(value_sums_, keys, weights, cotangent_rows(strip), width);
    add_to(key_sums_, keys, changes_, query_rows(strip), width);
    if (context_.buffers[kQueryGradient]) {
      scorer_.multiply({scorer_.transposed(),
                        {changes_, kStrip},
                        strip.query_gradient,
                        kStrip,
                        shape_.features,
                        width,
                        rows,
                        true});
    }
    if (context_.buffers[kBiasGradient]) {
      transpose_matrix(bias_gradient(queries.begin, keys.begin), shape_.keys, changes_, kStrip,
                       rows, width);
    }
  }

  // A query with no weights at all has NaN for them, which its masked values' gradient must get.
  bool ignores_masked(const Strip& strip, Index width) const {
    const float least = *std::min_element(strip.largest, strip.largest + width);
    return scorer_.ignores_masked(least) && (least > kMinusInfinity || shape_.zeroes_masked);
  }

  // Turns the scores into weights, and the weights' gradient in `changes_` into the scores'.
  void differentiate_softmax(float* scores, Index keys, Index width, const Strip& strip) const {
    for (Index lane = 0; lane < width; lane += kLanes) {
      const Floats shift = shift_for(load<Floats>(strip.largest + lane));
      const Floats share = load<Floats>(strip.share + lane);
      const Floats mean = load<Floats>(strip.mean_change + lane);
      float* changes = changes_;
      for (Index at = lane; at < keys * kStrip; at += kStrip) {
        const Floats weight = exp_of_negative(load<Floats>(scores + at) - shift) * share;
        store(scores + at, weight);
        store(changes + at, weight * (load<Floats>(changes + at) - mean));
      }
    }
  }

  void add_to(Sums sums, Range keys, const float* tile, RightFactor rows, Index width) const {
    if (!sums.data) return;
    scorer_.multiply({{tile, kStrip, 1},
                      rows,
                      sums.data + keys.begin * sums.stride,
                      sums.stride,
                      keys.size(),
                      rows.stride,
                      width,
                      true});
  }

  float* bias_gradient(Index query, Index key) const {
    const Index row = (sample_ * shape_.heads + head_) * shape_.queries + query;
    return buffer<float>(context_, kBiasGradient) + row * shape_.keys + key;
  }

  const AttentionAdjointPlan& plan_;
  const AttentionShape& shape_;
  const Context& context_;
  Scorer scorer_;
  Index key_pitch_, value_pitch_, strip_size_, sample_ = 0, head_ = 0;
  Byte* memory_;
  float* changes_;
  Sums key_sums_ = {}, value_sums_ = {};
};

// Buffers: q; k; v; bias; mask; result; statistics; cotangent; then, where wanted, q's gradient;
// k's and v's sums, as [sample][key][head][part][whole vectors]; the bias's gradient.
void attention_adjoint(const AttentionAdjointPlan& plan, Context& context) {
  const Index items = plan.shape.samples() * plan.shape.heads * plan.parts;
  run_attention_items<AdjointItem>(plan, context, items);
}
ACL_KERNEL(attention_adjoint);

struct SumPartsPlan {
  Index rows, parts, length, rows_per_item;
};

// Buffers: [row][part][whole vectors]; [row][length].
void sum_attention_parts(const SumPartsPlan& plan, Context& context) {
  const Index pitch = round_up(plan.length, kLanes);
  parallel_ranges(context, plan.rows, plan.rows_per_item, [&](Index begin, Index end) {
    for (Index row = begin; row < end; ++row) {
      const float* parts = buffer<const float>(context, 0) + row * plan.parts * pitch;
      for_each_vector(plan.length, [&](Index at, Index lanes) ACL_LAMBDA {
        Floats sum = {};
        for (Index part = 0; part < plan.parts; ++part)
          sum += load<Floats>(parts + part * pitch + at);
        store_first(buffer<float>(context, 1) + row * plan.length + at, sum, lanes);
      });
    }
  });
}
ACL_KERNEL(sum_attention_parts);

}  // namespace
}  // namespace acl
