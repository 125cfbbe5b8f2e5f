// Moves bytes on one thread, within a buffer or between two.
#include "kernels/cpu/base/kernel.h"

namespace acl {
namespace {

struct MoveBytesPlan {
  Index bytes;
};

// Buffers: source; target, which may overlap it.
void move_bytes(const MoveBytesPlan& plan, Context& context) {
  std::memmove(context.buffers[1], context.buffers[0], plan.bytes);
}
ACL_KERNEL(move_bytes);

}  // namespace
}  // namespace acl
