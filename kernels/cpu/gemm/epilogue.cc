#include "kernels/cpu/gemm/epilogue.h"

#include "kernels/cpu/simd/bfloat16.h"

namespace acl {
namespace {

ACL_INLINE Floats magnitude(Floats x) { return Floats(Ints(x) & 0x7fffffff); }

ACL_INLINE Floats logistic(Floats x) {
  const Floats small = exp_of_negative(-magnitude(x));
  return (x > 0 ? splat<Floats>(1) : small) / (1 + small);
}

ACL_INLINE Floats logistic_slope(Floats x) {
  const Floats small = exp_of_negative(-magnitude(x));
  return small / ((1 + small) * (1 + small));
}

// That of x * logistic(u), where `stretch` is x times the slope of u.
ACL_INLINE Floats gated_slope(Floats u, Floats stretch) {
  const Floats small = exp_of_negative(-magnitude(u)), share = 1 / (1 + small);
  return multiply_add(stretch * small, share, u > 0 ? splat<Floats>(1) : small) * share;
}

// (1 + tanh(u)) / 2 is logistic(2 * u), and for gelu 2 * u has these terms.
constexpr float kGeluLinear = 1.59576912f, kGeluCubic = 0.0713548163f;

// The normal distribution's CDF. The form is Abramowitz and Stegun's 7.1.26, with a minimax fit of
// the relative error, which is under 1e-6 as far as the tail is a normal float.
ACL_INLINE Floats normal_cdf(Floats x) {
  const Floats t = 1 / multiply_add(magnitude(x), splat<Floats>(0.3f), splat<Floats>(1));
  const Floats series = polynomial(t, 0.119625128f, 0.120817471f, 0.0995194524f, 0.129855372f,
                                   -0.0561186595f, 0.208989659f, -0.158728417f, 0.0360399338f);
  const Floats tail = series * t * exp_of_negative(-0.5f * x * x);
  return x > 0 ? 1 - tail : tail;
}

// The logarithm of the tail is a minimax fit, to 2.3e-4 of the tail. Beyond 8 that is under 1e-15.
ACL_INLINE Floats coarse_normal_cdf(Floats x) {
  const Floats size = magnitude(x);
  const Floats exponent = polynomial(size, -1.0003305f, -1.14700487f, -0.467330457f, -0.0469970596f,
                                     0.00589771906f, -0.000426780185f, 1.32076545e-05f);
  const Floats tail = size > 8 ? Floats{} : coarse_exp2(exponent);
  return x > 0 ? 1 - tail : tail;
}

// Of x / log2(e).
ACL_INLINE Floats coarse_logistic(Floats x) {
  const Floats small = coarse_exp2(-magnitude(x));
  return (x > 0 ? splat<Floats>(1) : small) / (1 + small);
}

template <class Map>
ACL_INLINE void transform(float* values, Index count, const Map& map) {
  for (Index i = 0; i < count; i += kLanes) {
    store_first(values + i, map(load_first<Floats>(values + i, count - i)), count - i);
  }
}

}  // namespace

void Activation::apply(float* values, Index count) const {
  const float factor = a;
  switch (function) {
    case kLeakyRelu:
      return transform(values, count, [=](Floats x) { return x >= 0 ? x : factor * x; });
    case kHardSwish:
      return transform(values, count, [unit = Clamp({kClamp, 1, 0})](Floats x) {
        return x * unit((x + 3) * (1 / 6.f));
      });
    case kSwish:
      return transform(values, count, [=](Floats x) { return x * logistic(factor * x); });
    case kLogistic:
      return transform(values, count, [](Floats x) { return logistic(x); });
    case kGelu:
      return transform(values, count, [](Floats x) { return x * normal_cdf(x); });
    case kGeluTanh:
      return transform(values, count, [](Floats x) {
        return x * logistic(x * polynomial(x * x, kGeluLinear, kGeluCubic));
      });
    case kNone:
    case kClamp:
      return;
  }
}

void Activation::apply_coarsely(Floats* values, Index count) const {
  const auto gate = [=](const auto& share) ACL_LAMBDA {
    for (Index i = 0; i < count; ++i) values[i] *= share(values[i]);
  };
  switch (function) {
    case kSwish:
      return gate([factor = float(a) * kLog2E](Floats x) { return coarse_logistic(factor * x); });
    case kGelu:
      return gate([](Floats x) { return coarse_normal_cdf(x); });
    case kGeluTanh:
      return gate([](Floats x) {
        return coarse_logistic(x * polynomial(x * x, kGeluLinear * kLog2E, kGeluCubic * kLog2E));
      });
    default:
      return apply(reinterpret_cast<float*>(values), count * kLanes);
  }
}

void Activation::times_slope(const float* x, const float* change, float* result,
                             Index count) const {
  const auto multiply = [=](const auto& slope) ACL_LAMBDA {
    for_each_vector(count, [&](Index i, Index lanes) ACL_LAMBDA {
      store_first(result + i,
                  slope(load_first<Floats>(x + i, lanes)) * load_first<Floats>(change + i, lanes),
                  lanes);
    });
  };
  switch (function) {
    case kSwish:
      return multiply(
          [factor = float(a)](Floats x) { return gated_slope(factor * x, factor * x); });
    case kLogistic:
      return multiply([](Floats x) { return logistic_slope(x); });
    case kGelu:
      return multiply([](Floats x) {
        return multiply_add(0.398942280f * x, exp_of_negative(-0.5f * x * x), normal_cdf(x));
      });
    default:
      ACL_ASSERT(function == kGeluTanh);
      return multiply([](Floats x) {
        return gated_slope(x * polynomial(x * x, kGeluLinear, kGeluCubic),
                           x * polynomial(x * x, kGeluLinear, 3 * kGeluCubic));
      });
  }
}

}  // namespace acl
