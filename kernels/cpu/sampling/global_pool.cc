// Pools each of many small, dense planes to one value. A plane is summed into a vector, and a
// vector's worth of those are folded together.
#include <limits>

#include "kernels/cpu/base/kernel.h"
#include "kernels/cpu/simd/vector.h"

namespace acl {
namespace {

struct GlobalPoolPlan {
  Index planes, plane_size, planes_per_item;
  Index is_max;
  double weight;  // of each pixel in a mean
};

// Runs add(total, values) along each plane, and merge(a, b) between lanes.
template <class Add, class Merge>
void pool_planes(const GlobalPoolPlan& plan, Context& context, float identity, const Add& add,
                 const Merge& merge) {
  const Index size = plan.plane_size;
  parallel_ranges(context, plan.planes, plan.planes_per_item, [&](Index begin, Index end) {
    const Floats none = splat<Floats>(identity);
    Ints is_in_tail = {};
    for (int i = 0; i < size % kLanes; ++i) is_in_tail[i] = -1;
    for (Index first = begin; first < end; first += kLanes) {
      const Index count = std::min<Index>(kLanes, end - first);
      Floats totals[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        const float* plane = buffer<const float>(context, 0) + std::min(first + i, end - 1) * size;
        Floats even = none, odd = none;
        Index at = 0;
        for (; at + 2 * kLanes <= size; at += 2 * kLanes) {
          even = add(even, load<Floats>(plane + at));
          odd = add(odd, load<Floats>(plane + at + kLanes));
        }
        if (at + kLanes <= size) even = add(even, load<Floats>(plane + at)), at += kLanes;
        if (at < size)
          odd = add(odd, is_in_tail ? load_first<Floats>(plane + at, size % kLanes) : none);
        totals[i] = merge(even, odd);
      }
      fold<kLanes>(totals, merge);
      store_first(buffer<float>(context, 1) + first, totals[0], count);
    }
  });
}

void global_pool(const GlobalPoolPlan& plan, Context& context) {
  if (plan.is_max) {
    const auto larger = [](Floats a, Floats b) ACL_LAMBDA { return max_keeping_nan(a, b); };
    return pool_planes(plan, context, -std::numeric_limits<float>::infinity(), larger, larger);
  }
  const Floats weight = splat<Floats>(plan.weight);
  const auto add = [weight](Floats sum, Floats x)
                       ACL_LAMBDA { return multiply_add(x, weight, sum); };
  pool_planes(plan, context, 0, add, kAdd);
}
ACL_KERNEL(global_pool);

}  // namespace
}  // namespace acl
