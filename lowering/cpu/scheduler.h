// Spreads a kernel's items over a thread pool that belongs to someone else.
//
// The calling thread always works, and waits only for threads that have really joined in, so a busy
// or single-threaded pool cannot stall it. Each thread starts on a range of its own, which keeps a
// layer's output in the cache of the core that reads it next, and then takes what others have left.
#pragma once

#include <functional>

#include "kernels/cpu/base/abi.h"

namespace acl {

class Scheduler : public Context {
 public:
  using Submit = std::function<void(std::function<void()>)>;

  Scheduler(void* const* buffers, int threads, Submit submit);
  Scheduler(const Scheduler&) = delete;
  ~Scheduler();

  // For kernels that an item of another scheduler runs. They get that item's thread alone, and
  // scratch memory apart from the item's.
  static Scheduler inside_item();

  // True if the scratch memory of some kernel could not be allocated, and it was not run.
  bool out_of_memory() const { return out_of_memory_; }

 private:
  Scheduler();

  static void spread_items(Context& self, Index items, Index scratch_bytes, Task task,
                           const void* closure);

  Submit submit_;
  unsigned teams_ = 0;  // a bit for each that it has used
  bool is_inside_item_ = false;
  bool out_of_memory_ = false;
};

}  // namespace acl
