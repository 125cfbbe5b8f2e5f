// Layer and RMS norm, whose statistics are those of a dense row. A row is read from memory once,
// and then twice more from the first-level cache.
#include <cmath>

#include "kernels/cpu/gemm/epilogue.h"
#include "kernels/cpu/norm/rows.h"
#include "kernels/cpu/norm/totals.h"
#include "kernels/cpu/simd/bfloat16.h"

namespace acl {
namespace {

struct RowNormPlan {
  Index rows, length, rows_per_item;
  Index groups;  // so many rows in turn have their own gamma and beta
  Index centres;
  double epsilon;
  Activation activation;
  DType result_type;  // bfloat16 only without a residual, and with at most a clamp
};

// The mean is `centre + excess`: the second is what rounding lost from the first.
struct Moments {
  Floats centre, excess, scale;

  ACL_INLINE Floats standardize(int r, Floats x) const {
    return (x - centre[r] - excess[r]) * scale[r];
  }
};

ACL_INLINE Moments find_moments(const RowNormPlan& plan, const float* x, const RowTile tile) {
  const auto read = [&](int r, Index c, Index lanes)
                        ACL_LAMBDA { return load_first<Floats>(x + tile.start(r) + c, lanes); };
  const float count = plan.length;
  Moments moments = {};
  if (plan.centres) {
    const auto terms = [&](int r, Index c, Index lanes)
                           ACL_LAMBDA { return TwoSums{read(r, c, lanes), Floats{}}; };
    moments.centre = sum_rows(plan.length, terms).first / count;
  }
  const TwoSums sums = sum_rows(plan.length, [&](int r, Index c, Index lanes) ACL_LAMBDA {
    const Floats centred = read(r, c, lanes) - moments.centre[r];
    return TwoSums{centred, centred * centred};
  });
  if (plan.centres) moments.excess = sums.first / count;
  const Floats variance = sums.second / count - moments.excess * moments.excess;
  for (int r = 0; r < kTileRows; ++r)
    moments.scale[r] = 1 / std::sqrt(std::max(variance[r], 0.f) + float(plan.epsilon));
  return moments;
}

// A row of gamma or of beta for each row of a tile, or else a number.
class Parameter {
 public:
  Parameter(const RowNormPlan& plan, const float* values, RowTile tile, float otherwise)
      : values_(values), otherwise_(otherwise) {
    for (int r = 0; r < kTileRows; ++r)
      starts[r] = plan.groups > 1 ? tile.row(r) % plan.groups * plan.length : 0;
  }

  ACL_INLINE Floats operator()(int r, Index c, Index lanes) const {
    return values_ ? load_first<Floats>(values_ + starts[r] + c, lanes) : splat<Floats>(otherwise_);
  }

  Index starts[kTileRows];

 private:
  const float* values_;
  float otherwise_;
};

// Buffers: x; gamma, beta and a residual to add first, or null; the result.
void row_norm(const RowNormPlan& plan, Context& context) {
  parallel_ranges(context, plan.rows, plan.rows_per_item, [&](Index begin, Index end) {
    const float *x = buffer<float>(context, 0), *residual = buffer<float>(context, 3);
    float* result = buffer<float>(context, 4);
    const float* source = residual ? result : x;
    const Clamp clamp(plan.activation);
    const DType type = plan.result_type;
    const float no_shift = clamp.low[0] == 0 ? 0.f : -0.f;  // as in rescale.cc
    for_each_row_tile({begin, end}, plan.length, [&](const RowTile tile) ACL_LAMBDA {
      const Index first = tile.start(0), size = tile.count * plan.length;
      if (residual) {
        for_each_vector(size, [&](Index i, Index lanes) ACL_LAMBDA {
          store_first(result + first + i,
                      load_first<Floats>(x + first + i, lanes) +
                          load_first<Floats>(residual + first + i, lanes),
                      lanes);
        });
      }
      const Moments moments = find_moments(plan, source, tile);
      const Parameter gamma(plan, buffer<float>(context, 1), tile, 1);
      const Parameter beta(plan, buffer<float>(context, 2), tile, no_shift);
      for (int r = 0; r < tile.count; ++r) {
        const Index start = first + r * plan.length;
        for_each_vector(plan.length, [&](Index c, Index lanes) ACL_LAMBDA {
          __builtin_prefetch(x + start + size + c);
          const Floats value =
              moments.standardize(r, load_first<Floats>(source + start + c, lanes));
          store_floats(type, result, start + c,
                       clamp(multiply_add(value, gamma(r, c, lanes), beta(r, c, lanes))), lanes);
        });
      }
      if (plan.activation.needs_pass()) plan.activation.apply(result + first, size);
    });
  });
}
ACL_KERNEL(row_norm);

// Buffers: x, gamma or null, the cotangent; each item's sums, as [items, 2, channels], or null; the
// gradients of x, gamma and beta, or null.
void row_norm_adjoint(const RowNormPlan& plan, Context& context) {
  const Index channels = plan.groups * plan.length;
  float* const sums = buffer<float>(context, 3);
  parallel_ranges(context, plan.rows, plan.rows_per_item, [&](Index begin, Index end) {
    const float *x = buffer<float>(context, 0), *cotangent = buffer<float>(context, 2);
    float* gradient = buffer<float>(context, 4);
    float* own = sums ? sums + begin / plan.rows_per_item * 2 * channels : nullptr;
    if (own) std::fill_n(own, 2 * channels, 0.f);
    for_each_row_tile({begin, end}, plan.length, [&](const RowTile tile) ACL_LAMBDA {
      const Moments moments = find_moments(plan, x, tile);
      const Parameter gamma(plan, buffer<float>(context, 1), tile, 1);
      const auto read = [&](const float* from, int r, Index c, Index lanes) ACL_LAMBDA {
        return load_first<Floats>(from + tile.start(r) + c, lanes);
      };
      const TwoSums totals = sum_rows(plan.length, [&](int r, Index c, Index lanes) ACL_LAMBDA {
        const Floats change = read(cotangent, r, c, lanes) * gamma(r, c, lanes);
        return TwoSums{change, change * moments.standardize(r, read(x, r, c, lanes))};
      });
      const Floats mean = plan.centres ? totals.first / float(plan.length) : Floats{};
      const Floats slope = totals.second / float(plan.length);
      for (int r = 0; r < tile.count; ++r) {
        for_each_vector(plan.length, [&](Index c, Index lanes) ACL_LAMBDA {
          const Floats value = moments.standardize(r, read(x, r, c, lanes));
          const Floats change = read(cotangent, r, c, lanes);
          const Floats rest = change * gamma(r, c, lanes) - mean[r] - value * slope[r];
          if (gradient) store_first(gradient + tile.start(r) + c, rest * moments.scale[r], lanes);
          if (!own) return;
          float *of_gamma = own + gamma.starts[r] + c, *of_beta = of_gamma + channels;
          store_first(of_gamma, multiply_add(change, value, load_first<Floats>(of_gamma, lanes)),
                      lanes);
          store_first(of_beta, change + load_first<Floats>(of_beta, lanes), lanes);
        });
      }
    });
  });
  const Index items = ceil_div(plan.rows, plan.rows_per_item);
  for (int i = 0; sums && i < 2; ++i) {
    add_item_sums(context, sums + i * channels, items, 2 * channels, channels,
                  buffer<float>(context, 5 + i));
  }
}
ACL_KERNEL(row_norm_adjoint);

}  // namespace
}  // namespace acl
