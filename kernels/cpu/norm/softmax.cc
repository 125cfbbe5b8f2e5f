// Softmax along the middle axis of [outer, length, inner]. Vectors run along that axis if it is the
// last, and otherwise along the inner one.
#include <cmath>
#include <limits>

#include "kernels/cpu/norm/rows.h"

namespace acl {
namespace {

struct SoftmaxPlan {
  Index outer, length, inner, is_log;
  double beta;
  Index tiles_per_item;
};

constexpr float kLowest = -std::numeric_limits<float>::infinity();
constexpr auto kLarger = [](Floats a, Floats b) { return a > b ? a : b; };

// A few dense rows. A statistic has a lane for each.
struct Rows {
  RowTile tile;

  // Calls body(offset, lanes, own) for each vector. own(statistic) is that of the vector's row.
  template <class Body>
  ACL_INLINE void for_each(const Body& body) const {
    for (int r = 0; r < tile.count; ++r) {
      for_each_vector(tile.length, [&](Index c, Index lanes)
                                       ACL_LAMBDA { body(tile.start(r) + c, lanes, own(r)); });
    }
  }

  template <class Term>
  ACL_INLINE Floats sum(const Term& term) const {
    return sum_rows(tile.length,
                    [&](int r, Index c, Index lanes) ACL_LAMBDA {
                      return TwoSums{term(tile.start(r) + c, lanes, own(r)), Floats{}};
                    })
        .first;
  }

  template <class Term>
  ACL_INLINE Floats largest(const Term& term) const {
    Floats most[kTileRows];
    std::fill_n(most, kTileRows, splat<Floats>(kLowest));
    for_each_row_vector({0, tile.length}, [&](int r, Index c, Index lanes) ACL_LAMBDA {
      most[r] = kLarger(first_lanes(term(tile.start(r) + c, lanes), lanes, kLowest), most[r]);
    });
    fold<kTileRows>(most, kLarger);
    return most[0];
  }

  int count() const { return kTileRows; }

  struct Own {
    int r;
    ACL_INLINE Floats operator()(Floats statistic) const { return splat<Floats>(statistic[r]); }
  };
  static Own own(int r) { return {r}; }
};

// A vector's worth of rows that lie side by side, with the same interface.
struct Columns {
  Index start, length, stride, lanes;

  template <class Body>
  ACL_INLINE void for_each(const Body& body) const {
    for (Index i = 0; i < length; ++i)
      body(start + i * stride, lanes, [](Floats statistic) { return statistic; });
  }

  template <class Term>
  ACL_INLINE Floats sum(const Term& term) const {
    Floats total = {}, lost = {};  // Kahan's, since one lane takes a whole row
    for_each([&](Index at, Index count, auto own) ACL_LAMBDA {
      const Floats step = term(at, count, own) - lost, next = total + step;
      lost = next - next == 0 ? next - total - step : Floats{}, total = next;
    });
    return total;
  }

  template <class Term>
  ACL_INLINE Floats largest(const Term& term) const {
    Floats most = splat<Floats>(kLowest);
    for_each([&](Index at, Index count, auto)
                 ACL_LAMBDA { most = kLarger(term(at, count), most); });
    return most;
  }

  int count() const { return kLanes; }
};

template <class Body>
void for_each_tile(const SoftmaxPlan& plan, Context& context, const Body& body) {
  const Index across = ceil_div(plan.inner, kLanes);
  if (plan.inner == 1) {
    parallel_ranges(context, plan.outer, plan.tiles_per_item * kTileRows, [&](Index a, Index b) {
      for_each_row_tile({a, b}, plan.length, [&](RowTile tile) ACL_LAMBDA { body(Rows{tile}); });
    });
    return;
  }
  parallel_ranges(context, plan.outer * across, plan.tiles_per_item, [&](Index begin, Index end) {
    for (Index tile = begin; tile < end; ++tile) {
      const Index first = tile % across * kLanes;
      body(Columns{tile / across * plan.length * plan.inner + first, plan.length, plan.inner,
                   std::min<Index>(kLanes, plan.inner - first)});
    }
  });
}

// Buffers: x; the result.
void softmax(const SoftmaxPlan& plan, Context& context) {
  for_each_tile(plan, context, [&](const auto tile) ACL_LAMBDA {
    const float *x = buffer<float>(context, 0), beta = plan.beta;
    float* result = buffer<float>(context, 1);
    const auto read = [&](const float* from, Index at, Index lanes)
                          ACL_LAMBDA { return load_first<Floats>(from + at, lanes); };
    // Stored, so that the product is rounded as the maximum was.
    const Floats most = tile.largest([&](Index at, Index lanes) ACL_LAMBDA {
      const Floats score = beta * read(x, at, lanes);
      if (beta != 1) store_first(result + at, score, lanes);
      return score;
    });
    const float* scores = beta == 1 ? x : result;
    const auto shifted = [&](Index at, Index lanes, auto own)
                             ACL_LAMBDA { return read(scores, at, lanes) - own(most); };
    if (plan.is_log) {
      Floats total = tile.sum([&](Index at, Index lanes, auto own)
                                  ACL_LAMBDA { return exp_of_negative(shifted(at, lanes, own)); });
      for (int i = 0; i < tile.count(); ++i) total[i] = std::log(total[i]);
      tile.for_each([&](Index at, Index lanes, auto own) ACL_LAMBDA {
        store_first(result + at, shifted(at, lanes, own) - own(total), lanes);
      });
      return;
    }
    tile.for_each([&](Index at, Index lanes, auto own) ACL_LAMBDA {
      store_first(result + at, exp_of_negative(shifted(at, lanes, own)), lanes);
    });
    const Floats inverse = 1 / tile.sum([&](Index at, Index lanes, auto)
                                            ACL_LAMBDA { return read(result, at, lanes); });
    tile.for_each([&](Index at, Index lanes, auto own) ACL_LAMBDA {
      store_first(result + at, read(result, at, lanes) * own(inverse), lanes);
    });
  });
}
ACL_KERNEL(softmax);

// Buffers: the softmax or its logarithm, and that one's cotangent; the gradient.
void softmax_adjoint(const SoftmaxPlan& plan, Context& context) {
  for_each_tile(plan, context, [&](const auto tile) ACL_LAMBDA {
    const float *result = buffer<float>(context, 0), *cotangent = buffer<float>(context, 1);
    float *gradient = buffer<float>(context, 2), beta = plan.beta;
    const bool is_log = plan.is_log;
    const Floats total = tile.sum([&](Index at, Index lanes, auto) ACL_LAMBDA {
      const Floats change = load_first<Floats>(cotangent + at, lanes);
      return is_log ? change : change * load_first<Floats>(result + at, lanes);
    });
    tile.for_each([&](Index at, Index lanes, auto own) ACL_LAMBDA {
      const Floats y = load_first<Floats>(result + at, lanes);
      const Floats change = load_first<Floats>(cotangent + at, lanes);
      const Floats slope =
          is_log ? change - exp_of_negative(y) * own(total) : y * (change - own(total));
      store_first(gradient + at, beta * slope, lanes);
    });
  });
}
ACL_KERNEL(softmax_adjoint);

}  // namespace
}  // namespace acl
