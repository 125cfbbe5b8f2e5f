// Weighted sums over rows and columns: resizing, average pooling and their gradients.
#include "kernels/cpu/sampling/separable.h"
#include "kernels/cpu/simd/bytes.h"

namespace acl {
namespace {

// Lanes past the end of a line hold anything and are never stored, so integers have to wrap around.
template <class V>
ACL_INLINE auto wrapping(V x) {
  if constexpr (std::is_arithmetic_v<V>) {
    return std::conditional_t<std::is_integral_v<V>, std::uint32_t, V>(x);
  } else {
    return Vector<decltype(wrapping(x[0])), sizeof(V)>(x);
  }
}

template <class T>
struct WeightedSum {
  using Sum = T;
  using Weight = T;
  static constexpr T kIdentity = 0;

  template <class V, class W>
  ACL_INLINE static V first(V x, W weight) {
    return next(V{}, x, weight);  // from plus zero, as XLA's sums start
  }

  template <class V, class W>
  ACL_INLINE static V next(V sum, V x, W weight) {
    if constexpr (std::is_same_v<V, Floats>) {
      return multiply_add(x, weight - V{}, sum);
#if defined(__FMA__)
    } else if constexpr (std::is_same_v<V, Vector<float, 16>>) {
      return _mm_fmadd_ps(x, weight - V{}, sum);
#endif
    } else {
      return V(wrapping(sum) + wrapping(x) * wrapping(weight));
    }
  }
};

struct FloatSum : WeightedSum<float> {
  using In = float;
  using Out = float;
  static constexpr bool kUnrolls = true;

  template <class V>
  ACL_INLINE static V read(const float* source) {
    return load<V>(source);
  }

  ACL_INLINE static void write(float* target, Floats sums, Index count) {
    store_first(target, sums, count);
  }
};

// Exact, so the order of the taps cannot matter. An int32 result keeps the weights' fraction bits.
template <class T, class Result>
struct FixedPointSum : WeightedSum<std::int32_t> {
  using In = T;
  using Out = Result;
  static constexpr bool kUnrolls = sizeof(Out) == 1;
  static constexpr int kFractionBits = 22;  // of two weights; see tensor/taps.py

  template <class V>
  ACL_INLINE static V read(const T* source) {
    return load_widened<V>(source);
  }

  ACL_INLINE static void write(Out* target, Ints sums, Index count) {
    if constexpr (sizeof(Out) == 1) {
      store_narrowed(target, Ints(wrapping(sums) + (1u << (kFractionBits - 1))) >> kFractionBits,
                     count);
    } else {
      store_first(target, sums, count);
    }
  }
};

template <class T>
void resample_bytes(const SeparablePlan& plan, Context& context) {
  if (plan.result_type == kInt32)
    return Separable<FixedPointSum<T, std::int32_t>>::run(plan, context);
  Separable<FixedPointSum<T, T>>::run(plan, context);
}

void resample(const SeparablePlan& plan, Context& context) {
  if (plan.source_type == kInt8) return resample_bytes<std::int8_t>(plan, context);
  if (plan.source_type == kUint8) return resample_bytes<std::uint8_t>(plan, context);
  ACL_ASSERT(plan.source_type == kFloat32 && plan.result_type == kFloat32);
  Separable<FloatSum>::run(plan, context);
}
ACL_KERNEL(resample);

}  // namespace
}  // namespace acl
