// An OpenCL device that Python has opened, with the memory that its jobs share.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "lowering/common/driver_owner.h"
#include "lowering/common/plan_reader.h"
#include "lowering/opencl/api.h"

namespace acl::cl {

extern Api api;
extern DriverOwner owner;

using Memory = std::shared_ptr<void>;  // owns a buffer's handle

// Throws a Failure that names `step`.
void check(Status status, const char* step);

struct Device {
  Handle context = nullptr, queue = nullptr;
  std::mutex turn;  // guards the rest; setting a kernel's arguments is not thread-safe
  std::map<Index, Handle> kernels;

  // Jobs take turns, so one arena serves them all. It is given back whenever an executable is
  // freed, and the next job grows it again.
  struct Slot {
    Memory memory;
    Index bytes = 0;
  };
  std::vector<Slot> arena;

  // Page-locked host memory, which a GPU copies several times faster than any other.
  static constexpr std::size_t kStagingBytes = 32 << 20;
  char* staging();

  Memory allocate(Flags flags, std::size_t bytes, void* host = nullptr) const;
  // For the holder of `turn`. The kernel's arguments are the buffers, and then the plan.
  void launch(Index kernel, Index groups, Index group, const std::vector<Handle>& buffers,
              Words plan);
  void grow_arena(Words sizes);

 private:
  Memory staging_memory_;
  void* staging_ = nullptr;
};

Device& device_for(Index key);

}  // namespace acl::cl
