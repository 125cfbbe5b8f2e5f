// The derivative of a smooth activation, applied to a tangent or a cotangent.
#include "kernels/cpu/gemm/epilogue.h"

namespace acl {
namespace {

struct TimesSlopePlan {
  Index count, item_size;
  Activation activation;
};

// Buffers: the activation's input; the change; the result.
void times_slope(const TimesSlopePlan& plan, Context& context) {
  parallel_ranges(context, plan.count, plan.item_size, [&](Index begin, Index end) {
    plan.activation.times_slope(buffer<float>(context, 0) + begin,
                                buffer<float>(context, 1) + begin,
                                buffer<float>(context, 2) + begin, end - begin);
  });
}
ACL_KERNEL(times_slope);

}  // namespace
}  // namespace acl
