// What attention and its gradient share: one head's scores, a tile at a time.
//
// A tile is a *block* of keys by a *strip* of queries, with the queries along the vectors. A
// softmax then needs no sum across lanes, and the keys and values need no transposing.
#pragma once

#include <array>
#include <limits>

#include "kernels/cpu/base/arena.h"
#include "kernels/cpu/base/transpose.h"
#include "kernels/cpu/gemm/strided.h"

namespace acl {

constexpr Index kStrip = 64;  // queries, and the distance between the rows of a tile
constexpr Index kBlock = 96;  // keys; a tile and its right factor then fit the first-level cache
constexpr Index kMostBatchAxes = 8;
constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// Where an operand's elements are. A stride is zero along an axis that it is broadcast over.
// Rows are tokens and columns are features, but queries and keys for the bias and the mask.
struct HeadStrides {
  Index offset, batch[kMostBatchAxes], head, row, column;
};

struct AttentionShape {
  Index batch[kMostBatchAxes];
  Index heads, group;  // `group` query heads share a key head
  Index queries, keys, features, value_features;
  HeadStrides q, k, v, bias, mask;
  double scale, masked_score;
  Index is_causal, zeroes_masked;
  Arithmetic arithmetic;

  Index left_size(Index rows, Index depth) const {
    return StridedMultiplier::left_size(arithmetic, rows, depth);
  }
  Index right_size(Index depth, Index columns) const {
    return StridedMultiplier::right_size(arithmetic, depth, columns);
  }

  Index samples() const {
    Index count = 1;
    for (Index size : batch) count *= size;
    return count;
  }
};

enum { kQueries, kKeys, kValues, kScoreBias, kScoreMask };

// The rows of one head, in float32 or bfloat16.
struct HeadRows {
  const void* data;
  DType type;
  Index first, stride;

  // Copies rows into scratch, where they are close together and end in zeros up to a whole vector.
  void copy(float* target, Range rows, Index length, float factor = 1) const {
    constexpr Index kAhead =
        8;  // rows; they are too far apart for the processor to fetch by itself
    const HeadRows self = *this;
    for (Index row = rows.begin; row < rows.end; ++row, target += round_up(length, kLanes)) {
      for_each_vector(length, [&](Index i, Index lanes) ACL_LAMBDA {
        const Index at = self.first + row * self.stride + i;
        __builtin_prefetch(static_cast<const Byte*>(self.data) +
                           (at + kAhead * self.stride) * float_bytes(self.type));
        store(target + i, factor * load_floats(self.type, self.data, at, lanes));
      });
    }
  }
};

// Cuts some queries into strips of whole vectors, and of nearly equal width.
class Strips {
 public:
  explicit Strips(Range queries) : queries_(queries), count_(ceil_div(queries.size(), kStrip)) {}

  Index count() const { return count_; }

  Range operator[](Index index) const {
    const Range vectors = piece_of(ceil_div(queries_.size(), kLanes), count_, index);
    return {queries_.begin + vectors.begin * kLanes,
            std::min(queries_.end, queries_.begin + vectors.end * kLanes)};
  }

 private:
  Range queries_;
  Index count_;
};

// Calls body(first lane, vectors) for groups of a strip's vectors that suit the registers.
template <class Body>
ACL_INLINE void for_each_vector_group(Index width, const Body& body) {
  for (Index first = 0; first < width; first += 4 * kLanes) {
    with_constant<1, 4>(std::min<Index>(4, ceil_div(width - first, kLanes)),
                        [&](auto vectors) ACL_LAMBDA { body(first, vectors); });
  }
}

class Scorer {
 public:
  enum Attended { kNoKey, kSomeKeys, kAllKeys };

  const StridedMultiplier multiply;

  Scorer(const AttentionShape& shape, bool is_for_gradients, const Context& context, Arena& arena)
      : multiply(shape.arithmetic, shape.left_size(kBlock, kStrip),
                 shape.right_size(kBlock, kStrip), arena),
        is_for_gradients_(is_for_gradients),
        shape_(shape),
        context_(context),
        key_pitch_(round_up(shape.features, kLanes)),
        value_pitch_(round_up(shape.value_features, kLanes)),
        keys_(arena.take<float>(kBlock * key_pitch_)),
        values_(arena.take<float>(kBlock * value_pitch_)),
        scores_(arena.take<float>(kBlock * kStrip)),
        addends_(arena.take<float>(kBlock * kStrip)),
        staged_(arena.take<float>(kStrip * std::max({kBlock, key_pitch_, value_pitch_}))) {
    const auto room = [&](Index rows, Index depth) {
      return arena.take<Word>(shape.left_size(rows, depth));
    };
    key_rows_ = {keys_, key_pitch_, 1, room(kBlock, shape.features)};
    if (is_for_gradients) {
      value_rows_ = {values_, value_pitch_, 1, room(kBlock, shape.value_features)};
      transposed_ = {keys_, 1, key_pitch_, room(shape.features, kBlock)};
    } else {
      transposed_ = {values_, 1, value_pitch_, room(shape.value_features, kBlock)};
    }
  }

  void select_head(Index sample, Index head, std::array<DType, 3> types) {
    q_ = rows_of(kQueries, shape_.q, types[0], sample, head);
    k_ = rows_of(kKeys, shape_.k, types[1], sample, head / shape_.group);
    v_ = rows_of(kValues, shape_.v, types[2], sample, head / shape_.group);
    bias_ = origin<float>(kScoreBias, shape_.bias, sample, head);
    mask_ = origin<Byte>(kScoreMask, shape_.mask, sample, head);
    held_block_ = -1;
  }

  HeadRows rows_of(int operand, const HeadStrides& strides, DType type, Index sample,
                   Index head) const {
    Index at = strides.offset + head * strides.head;
    for (Index axis = kMostBatchAxes - 1; sample > 0; sample /= shape_.batch[axis--])
      at += sample % shape_.batch[axis] * strides.batch[axis];
    return {context_.buffers[operand], type, at, strides.row};
  }

  // Where a head starts in one of the buffers, or null if that is left out.
  template <class T>
  const T* origin(int operand, const HeadStrides& strides, Index sample, Index head) const {
    const T* data = buffer<const T>(context_, operand);
    return data ? data + rows_of(operand, strides, kFloat32, sample, head).first : nullptr;
  }

  // The scaled queries of a strip: as rows, and with a row for each feature.
  void pack_queries(Range queries, float* rows, float* columns, Word* rounded) const {
    pack_strip(q_, queries, shape_.features, shape_.scale, rows, columns, rounded);
  }

  // `rows` may be null, if only `columns` are wanted. Those are also `rounded`.
  void pack_strip(const HeadRows& source, Range queries, Index length, float factor, float* rows,
                  float* columns, Word* rounded) const {
    const Index pitch = round_up(length, kLanes), count = queries.size(),
                whole = round_up(count, kLanes);
    if (!rows) rows = staged_;
    source.copy(rows, queries, length, factor);
    std::fill(rows + count * pitch, rows + whole * pitch, 0.f);
    transpose_matrix(columns, kStrip, rows, pitch, whole, length);
    multiply.round(RightFactor{columns, kStrip, rounded}, length, count);
  }

  // Room for a strip's rows, until the next call of any other function.
  float* spare_rows() const { return staged_; }

  Attended find_attended(Range keys, Range queries) const {
    if (shape_.is_causal && keys.begin >= queries.end) return kNoKey;
    Byte any = !mask_, all = !shape_.is_causal || keys.end <= queries.begin + 1;
    const Index rows = shape_.mask.row ? queries.size() : 1;
    const Index columns = shape_.mask.column ? keys.size() : 1;
    for (Index row = 0; mask_ && row < rows && (all || !any); ++row) {
      const Byte* flags = mask_at(queries.begin + row, keys.begin);
      for (Index i = 0; i < columns; ++i) any |= flags[i], all &= flags[i];
    }
    return !any ? kNoKey : all ? kAllKeys : kSomeKeys;
  }

  // Whether masked keys have no weight for a query whose largest score is this.
  bool ignores_masked(float largest) const {
    constexpr float kUnderflow = 104;  // exp(-104) is zero
    return masked_score() == kMinusInfinity || largest > masked_score() + kUnderflow;
  }

  // The tile of scores, from `pack_queries`' columns. It lasts until the next call.
  float* score(Range keys, Range queries, RightFactor columns, Attended attended) {
    ACL_ASSERT(keys.size() <= kBlock && queries.size() <= kStrip);
    hold_block(keys);
    multiply({key_rows_, columns, scores_, kStrip, keys.size(), queries.size(), shape_.features,
              false, true});
    if (bias_) {
      const HeadStrides& strides = shape_.bias;
      stage(bias_ + queries.begin * strides.row + keys.begin * strides.column, strides, keys,
            queries);
      each_vector(keys, queries, [&](Index at) ACL_LAMBDA {
        store(scores_ + at, load<Floats>(scores_ + at) + load<Floats>(addends_ + at));
      });
    }
    if (attended != kAllKeys) {
      if (mask_) stage(mask_at(queries.begin, keys.begin), shape_.mask, keys, queries);
      replace_masked(scores_, keys, queries, masked_score());
    }
    return scores_;
  }

  // In a tile like the one that was last scored.
  void replace_masked(float* tile, Range keys, Range queries, float value) const {
    Ints lanes;
    for (int i = 0; i < kLanes; ++i) lanes[i] = i;
    const Floats filler = splat<Floats>(value);
    const int lead = std::clamp(keys.begin - queries.begin, -kBlock, kStrip);
    each_vector(keys, queries, [&](Index at) ACL_LAMBDA {
      Floats kept = load<Floats>(tile + at);
      if (mask_) kept = load<Floats>(addends_ + at) != 0 ? kept : filler;
      if (shape_.is_causal) kept = lanes >= int(lead + at / kStrip - at % kStrip) ? kept : filler;
      store(tile + at, kept);
    });
  }

  // Of the last scored block. The gradients have the values and the transposed keys; attention
  // itself has the transposed values.
  const LeftFactor& values() const { return value_rows_; }
  const LeftFactor& transposed() const { return transposed_; }

 private:
  float masked_score() const { return shape_.zeroes_masked ? kMinusInfinity : shape_.masked_score; }

  const Byte* mask_at(Index query, Index key) const {
    return mask_ + query * shape_.mask.row + key * shape_.mask.column;
  }

  void hold_block(Range keys) {
    if (std::exchange(held_block_, keys.begin) == keys.begin) return;
    k_.copy(keys_, keys, shape_.features);
    v_.copy(values_, keys, shape_.value_features);
    multiply.round(key_rows_, keys.size(), shape_.features);
    if (is_for_gradients_) multiply.round(value_rows_, keys.size(), shape_.value_features);
    multiply.round(transposed_, is_for_gradients_ ? shape_.features : shape_.value_features,
                   keys.size());
  }

  template <class Body>
  ACL_INLINE static void each_vector(Range keys, Range queries, const Body& body) {
    for (Index key = 0; key < keys.size(); ++key) {
      for (Index lane = 0; lane < queries.size(); lane += kLanes) body(key * kStrip + lane);
    }
  }

  // Puts part of the bias or the mask into `addends_`, laid out as a tile.
  template <class T>
  void stage(const T* first, const HeadStrides& strides, Range keys, Range queries) {
    if (strides.row == 0) {
      return each_vector(keys, queries, [&](Index at) ACL_LAMBDA {
        store(addends_ + at, splat<Floats>(first[at / kStrip * strides.column]));
      });
    }
    if constexpr (std::is_same_v<T, float>) {
      if (strides.column)
        return transpose_matrix(addends_, kStrip, first, strides.row, queries.size(), keys.size());
    }
    const Index count = keys.size();
    for (Index row = 0; row < queries.size(); ++row, first += strides.row) {
      float* line = staged_ + row * kBlock;
      if (strides.column) {
        std::copy_n(first, count, line);
      } else {
        std::fill_n(line, count, *first);
      }
    }
    transpose_matrix(addends_, kStrip, staged_, kBlock, queries.size(), count);
  }

  const bool is_for_gradients_;
  const AttentionShape& shape_;
  const Context& context_;
  Index key_pitch_, value_pitch_, held_block_ = -1;
  float *keys_, *values_, *scores_, *addends_, *staged_;
  LeftFactor key_rows_ = {}, value_rows_ = {}, transposed_ = {};
  HeadRows q_ = {}, k_ = {}, v_ = {};
  const float* bias_ = nullptr;
  const Byte* mask_ = nullptr;
};

// What is taken from the scores before the exponential: not minus infinity, which would give NaN.
ACL_INLINE Floats shift_for(Floats largest) {
  return largest == kMinusInfinity ? Floats{} : largest;
}

// Runs Item(plan, context, arena).run(item) for each item, in the scratch that the class takes.
template <class Item, class Plan>
void run_attention_items(const Plan& plan, Context& context, Index items) {
  Arena sizing(nullptr);
  const Item measured(plan, context, sizing);
  parallel_for(context, items, sizing.used(), [&](Index item, void* scratch) {
    const UnitScope scope(plan.shape.arithmetic.unit);
    Arena arena(scratch);
    Item(plan, context, arena).run(item);
  });
}

}  // namespace acl
