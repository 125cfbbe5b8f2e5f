// The entry points of one instruction set's kernel library.
#include "kernels/cpu/base/kernel.h"
#include "kernels/cpu/simd/vector.h"

namespace acl {
namespace {
const Kernel* newest = nullptr;
}

const Kernel* add_to_library(const Kernel* kernel) {
  const Kernel* previous = newest;
  newest = kernel;
  return previous;
}

ACL_EXPORT const Kernel* acl_kernels() { return newest; }
ACL_EXPORT int acl_vector_bytes() { return kVectorBytes; }
ACL_EXPORT int acl_vector_registers() { return kVectorRegisters; }

}  // namespace acl
