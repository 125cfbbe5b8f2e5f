// Replaces each byte by its entry in a table.
#include "kernels/cpu/base/kernel.h"
#include "kernels/cpu/simd/integer.h"

namespace acl {
namespace {

struct LookupPlan {
  Index count;
  Byte table[256];
};

constexpr Index kGrain = 1 << 15;

// Buffers: input; output.
void lookup(const LookupPlan& plan, Context& context) {
  Bytes rows[16];
  spread_table(rows, plan.table);
  parallel_ranges(context, plan.count, kGrain, [&](Index begin, Index end) {
    const Byte* input = buffer<const Byte>(context, 0);
    Byte* output = buffer<Byte>(context, 1);
    for (Index i = begin; i < end; i += kVectorBytes) {
      store_first(output + i, look_up(rows, load_first<Bytes>(input + i, end - i)), end - i);
    }
  });
}
ACL_KERNEL(lookup);

}  // namespace
}  // namespace acl
