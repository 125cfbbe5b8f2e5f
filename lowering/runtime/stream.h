// One device's work, in order. Callers enqueue it on their own threads and do not wait for it.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>

#include "lowering/runtime/pool.h"

namespace acl::runtime {

// Passes once the work before it is done. Null has passed.
using Fence = std::shared_ptr<void>;

bool has_passed(const Fence& fence);

// Throws a Failure if the work failed.
void wait_for(const Fence& fence);

// Throws a Failure in a process that was forked from the one that opened the driver.
void require_own_process();

// A stream is never destroyed, because arrays can outlive static objects.
class Stream {
 public:
  Stream(cl::Device& device, Index limit, Index block_limit, bool shares_host_memory);

  // A fence after all work so far. If the device is far behind, it waits for some of that work.
  Fence mark();

  // Has another thread call `then` once the fence has passed, or the work has failed.
  void after(Fence fence, std::function<void()> then);

  // Waits for all work, and for all that is to be called after it.
  void drain();

  // `host` has to last until the next fence passes.
  Storage upload(const void* host, Index bytes);
  void download(const Storage& storage, void* host, Index bytes);
  Storage copy(const Storage& storage, Index bytes);

  cl::Device& device;
  Pool pool;
  const bool shares_host_memory;

 private:
  void serve_waiting();

  std::mutex lock_;
  std::condition_variable changed_;
  std::deque<Fence> in_flight_;
  std::deque<std::pair<Fence, std::function<void()>>> waiting_;
};

}  // namespace acl::runtime
