// What a layer does to its sums before it stores them: adds the residual and applies the
// activation.
#pragma once

#include <limits>

#include "kernels/cpu/base/kernel.h"
#include "kernels/cpu/simd/vector.h"

namespace acl {

enum Function : Index {
  kNone,
  kClamp,
  kLeakyRelu,
  kHardSwish,
  kSwish,
  kLogistic,
  kGelu,
  kGeluTanh
};

struct Activation {
  Function function;
  double a, b;  // a clamp's upper and lower bounds

  // A clamp is cheap enough to apply in registers. Any other function is a second pass, with
  // `apply`, over values that are still in the first-level cache.
  bool needs_pass() const { return function > kClamp; }
  void apply(float* values, Index count) const;

  // The same for whole vectors, with only the digits that a result in bfloat16 needs.
  void apply_coarsely(Floats* values, Index count) const;

  // For swish, the logistic function and both gelus.
  void times_slope(const float* x, const float* change, float* result, Index count) const;
};

// A scale and a shift for each filter's sum. Both are null, or neither is.
struct FilterScales {
  const float *scale, *shift;

  struct Loaded {
    Floats scale, shift;

    ACL_INLINE Floats operator()(Floats sum) const { return multiply_add(sum, scale, shift); }
  };

  // Those of `lanes` filters. If there are none, not even the sign of a zero changes.
  ACL_INLINE Loaded load(Index filter, Index lanes) const {
    if (!scale) return {splat<Floats>(1), splat<Floats>(-0.f)};
    return {load_first<Floats>(scale + filter, lanes), load_first<Floats>(shift + filter, lanes)};
  }
};

struct Clamp {
  Floats low, high;

  explicit Clamp(const Activation& activation) {
    const bool clamps = activation.function == kClamp;
    constexpr float kInfinity = std::numeric_limits<float>::infinity();
    low = splat<Floats>(clamps ? activation.b : -kInfinity);
    high = splat<Floats>(clamps ? activation.a : kInfinity);
  }

  ACL_INLINE Floats operator()(Floats x) const { return clamp_keeping_nan(x, low, high); }
};

}  // namespace acl
