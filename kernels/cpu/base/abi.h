// The boundary between a kernel library and whatever runs it. Kernels know nothing of XLA: they get
// a plan, some buffers and a way to spread work over threads.
#pragma once

#include <cstddef>
#include <cstdint>

#define ACL_EXPORT extern "C" __attribute__((visibility("default")))

namespace acl {

using Index = std::int64_t;

// In `make sanitize`'s build, allocations have their exact size and masked accesses are checked.
#if defined(ACL_SANITIZED)
constexpr bool kSanitized = true;
#else
constexpr bool kSanitized = false;
#endif

struct Context {
  using Task = void (*)(const void* closure, Index item, void* scratch);

  void* const* buffers;  // as the kernel's comment lists them; null for one that is left out
  int threads;

  // Calls `task` once for each item below `items`, and returns when all are done. Neighbouring
  // items tend to run on one thread, in order. Each thread has `scratch_bytes` of its own,
  // aligned to 64 bytes. Denormal floats are treated as zero.
  void (*spread)(Context& self, Index items, Index scratch_bytes, Task task, const void* closure);
};

struct Kernel {
  const char* name;
  std::size_t plan_bytes;
  void (*run)(const void* plan, Context& context);
  const Kernel* next;
};

}  // namespace acl
