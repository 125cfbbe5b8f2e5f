// Max pooling. Padding is simply not among a window's taps.
#include <limits>

#include "kernels/cpu/sampling/separable.h"
#include "kernels/cpu/simd/bfloat16.h"

namespace acl {
namespace {

template <class T>
struct Maximum {
  using In = T;
  using Sum = T;
  using Out = T;
  using Weight = Byte;  // unused
  using Limits = std::numeric_limits<T>;
  static constexpr bool kUnrolls = sizeof(T) == 1 || std::is_floating_point_v<T>;
  static constexpr T kIdentity = Limits::has_infinity ? -Limits::infinity() : Limits::min();

  template <class V>
  ACL_INLINE static V read(const T* source) {
    return load<V>(source);
  }

  template <class V, class W>
  ACL_INLINE static V first(V x, W) {
    return x;
  }

  template <class V, class W>
  ACL_INLINE static V next(V best, V x, W) {
    return max_keeping_nan(best, x);
  }

  template <class V>
  ACL_INLINE static void write(T* target, V maxima, Index count) {
    store_first(target, maxima, count);
  }
};

struct Bfloat16Maximum : Maximum<float> {
  using In = Bfloat16;
  using Out = Bfloat16;

  template <class V>
  ACL_INLINE static V read(const In* source) {
    return widened<V>(load<Bfloat16sLike<V>>(source));
  }

  template <class V>
  ACL_INLINE static void write(Out* target, V maxima, Index count) {
    store_first(target, upper_halves(maxima), count);
  }
};

void max_pool(const SeparablePlan& plan, Context& context) {
  switch (plan.source_type) {
    case kBfloat16:
      return Separable<Bfloat16Maximum>::run(plan, context);
    case kInt8:
      return Separable<Maximum<std::int8_t>>::run(plan, context);
    case kUint8:
      return Separable<Maximum<std::uint8_t>>::run(plan, context);
    case kInt16:
      return Separable<Maximum<std::int16_t>>::run(plan, context);
    case kUint16:
      return Separable<Maximum<std::uint16_t>>::run(plan, context);
    case kInt32:
      return Separable<Maximum<std::int32_t>>::run(plan, context);
    default:
      ACL_ASSERT(plan.source_type == kFloat32);
      return Separable<Maximum<float>>::run(plan, context);
  }
}
ACL_KERNEL(max_pool);

}  // namespace
}  // namespace acl
