// Local response normalization. The tensor is a stack of lines; a window covers a few neighbouring
// lines, and a few taps along the line. Pieces of lines are laid end to end with zeros between
// them, so that the costly power runs on full vectors however short the lines are.
#include <cmath>

#include "kernels/cpu/base/kernel.h"
#include "kernels/cpu/simd/vector.h"

namespace acl {
namespace {

struct ResponseNormPlan {
  Index lines, length;
  Index stack, stack_radius;  // a window stays within one stack of this many lines
  Index step, radius;         // the taps along a line
  Index piece, lines_per_item;
  double alpha, beta, kappa;
};

// For positive normal numbers.
ACL_INLINE Floats logarithm2(Floats x) {
  const Ints exponent = (Ints(x) - 0x3f3504f3) >> 23;  // leaves a mantissa within sqrt(2) of one
  const Floats mantissa = Floats(Ints(x) - exponent * (1 << 23));
  const Floats t = (mantissa - 1) / (mantissa + 1), t2 = t * t;
  const Floats series = polynomial(t2, 1, 1 / 3.f, 1 / 5.f, 1 / 7.f, 1 / 9.f);  // atanh(t) / t
  return multiply_add(series, t * float(2 / M_LN2), __builtin_convertvector(exponent, Floats));
}

// For results that are normal numbers.
ACL_INLINE Floats exponential2(Floats x) {
  const Ints whole = __builtin_convertvector(x + 128.5f, Ints) - 128;
  const Floats r = (x - __builtin_convertvector(whole, Floats)) * float(M_LN2);
  return Floats(Ints(exp_near_zero(r)) + whole * (1 << 23));
}

// Replaces each value by value^-beta. `count` is a whole number of vectors.
void invert_power(float* values, Index count, float beta) {
  const auto each = [=](auto function) {
    std::transform(values, values + count, values, function);
  };
  if (beta == 0.5f) return each([](float x) { return 1 / std::sqrt(x); });
  if (beta == 1.0f) return each([](float x) { return 1 / x; });
  if (beta == 0.75f) {
    return each([](float x) { return 1 / (std::sqrt(x) * std::sqrt(std::sqrt(x))); });
  }
  const float limit = std::exp2(120 / std::max(1.0f, std::abs(beta))), least = 1 / limit;
  int unusual = 0;
  for (Index i = 0; i < count; ++i) unusual |= !(values[i] > least) | !(values[i] < limit);
  if (unusual) return each([beta](float x) { return std::pow(x, -beta); });
  for (Index i = 0; i < count; i += kLanes) {
    store(values + i, exponential2(logarithm2(load<Floats>(values + i)) * -beta));
  }
}

// Sums the squares of `lines` lines into `sums`, which gets zeros up to a whole vector.
ACL_INLINE void add_squares(float* sums, const float* from, Index count, Index lines, Index pitch) {
  for (Index i = 0; i < count; i += kLanes) {
    Floats sum = {};
    for (Index line = 0; line < lines; ++line) {
      const Floats x = load_first<Floats>(from + line * pitch + i, count - i);
      sum = multiply_add(x, x, sum);
    }
    store(sums + i, sum);
  }
}

void local_response_norm(const ResponseNormPlan& plan, Context& context) {
  const Index halo = plan.step * plan.radius, pieces = ceil_div(plan.length, plan.piece);
  const Index pitch = plan.piece + halo;  // several lines to an item means one piece to a line
  const Index room = round_up(plan.lines_per_item * pitch + 2 * halo, kLanes) + 2 * kLanes;
  const Index items = ceil_div(plan.lines, plan.lines_per_item) * pieces;
  const float alpha = plan.alpha, kappa = plan.kappa;
  parallel_for(context, items, 2 * room * sizeof(float), [&](Index item, void* scratch) {
    const Index first = item / pieces * plan.lines_per_item, begin = item % pieces * plan.piece;
    const Index lines = std::min(plan.lines_per_item, plan.lines - first), length = plan.length;
    const Index count = std::min(plan.piece, length - begin);
    const float* x = buffer<const float>(context, 0) + first * length + begin;
    float* y = buffer<float>(context, 1) + first * length + begin;
    float *squares = static_cast<float*>(scratch), *factors = squares + room;

    std::fill_n(squares, room, 0.0f);
    const Index before = std::min(halo, begin), after = std::min(halo, length - begin - count);
    for (Index i = 0, level = first % plan.stack; i < lines; ++i) {
      const Index above = std::min(plan.stack_radius, level);
      const Index below = std::min(plan.stack_radius, plan.stack - 1 - level);
      add_squares(squares + i * pitch + halo - before, x + (i - above) * length - before,
                  before + count + after, above + 1 + below, length);
      level = level + 1 < plan.stack ? level + 1 : 0;
    }

    const Index total = round_up((lines - 1) * pitch + count, kLanes), step = plan.step;
    for (Index i = 0; i < total; i += kLanes) {
      Floats sum = load<Floats>(squares + i);
      for (Index at = step; at <= 2 * halo; at += step) sum += load<Floats>(squares + i + at);
      store(factors + i, multiply_add(sum, splat<Floats>(alpha), splat<Floats>(kappa)));
    }
    invert_power(factors, total, plan.beta);

    for (Index line = 0; line < lines; ++line, x += length, y += length, factors += pitch) {
      for (Index i = 0; i < count; i += kLanes) {
        const Floats value = load_first<Floats>(x + i, count - i);
        store_first(y + i, value * load<Floats>(factors + i), count - i);
      }
    }
  });
}
ACL_KERNEL(local_response_norm);

}  // namespace
}  // namespace acl
