#include "lowering/opencl/device.h"

#include <algorithm>
#include <atomic>

#include "lowering/common/held.h"

namespace acl::cl {

Api api;
DriverOwner owner;

namespace {

std::atomic<Index> allocated_bytes;

}  // namespace

void check(Status status, const char* step) {
  if (status == 0) return;
  const bool full = is_out_of_memory(status);
  throw Failure{full ? ffi::ErrorCode::kResourceExhausted : ffi::ErrorCode::kInternal,
                std::string(full ? "the OpenCL device is out of memory" : "OpenCL failed") +
                    " while " + step + " (error " + std::to_string(status) + ")"};
}

Device& device_for(Index key) {
  // Never destroyed, because executables can outlive static objects.
  static auto& lock = *new std::mutex;
  static auto& devices = *new std::map<Index, Device>;
  const std::lock_guard<std::mutex> guard(lock);
  return devices[key];
}

Memory Device::allocate(Flags flags, std::size_t bytes, void* host) const {
  Status status = 0;
  const Handle handle = api.create_buffer(context, flags, bytes, host, &status);
  check(status, "allocating a buffer");
  const Index counted = flags & (kUseHostPointer | kAllocateHostPointer) ? 0 : bytes;
  allocated_bytes += counted;
  return Memory(handle, [counted](Handle buffer) {
    if (!owner.is_forked()) api.release_buffer(buffer);
    allocated_bytes -= counted;
  });
}

void Device::launch(Index key, Index groups, Index group_size, const std::vector<Handle>& buffers,
                    Words plan) {
  const auto found = kernels.find(key);
  if (found == kernels.end()) {
    refuse("an OpenCL kernel could not be built, or the program is from another build of acl_jax");
  }
  const Handle kernel = found->second;
  Count index = 0;
  for (const Handle& buffer : buffers)
    check(api.set_argument(kernel, index++, sizeof buffer, &buffer), "passing a buffer");
  check(api.set_argument(kernel, index, plan.size() * sizeof(Index), plan.begin()),
        "passing a plan");
  const std::size_t group = group_size, items = groups * group;
  check(api.launch(queue, kernel, 1, nullptr, &items, &group, 0, nullptr, nullptr), "launching");
}

void Device::grow_arena(Words sizes) {
  arena.resize(std::max(arena.size(), sizes.size()));
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    require_intact(sizes[i] > 0);
    if (arena[i].bytes >= sizes[i]) continue;
    arena[i] = {};
    arena[i] = {allocate(kReadWrite, sizes[i]), sizes[i]};
  }
}

char* Device::staging() {
  if (!staging_) {
    Status status = 0;
    staging_memory_ = allocate(kReadWrite | kAllocateHostPointer, kStagingBytes);
    staging_ = api.map(queue, staging_memory_.get(), true, kMapRead | kMapWrite, 0, kStagingBytes,
                       0, nullptr, nullptr, &status);
    check(status, "mapping memory for transfers");
  }
  return static_cast<char*>(staging_);
}

// `library` is any shared library that links the OpenCL loader.
ACL_EXPORT int acl_opencl_load(const char* library) {
  owner.claim();
  return api.load(library);
}

ACL_EXPORT void acl_opencl_add_device(Index key, Handle context, Handle queue) {
  Device& device = device_for(key);
  const std::lock_guard<std::mutex> turn(device.turn);
  device.context = context, device.queue = queue;
}

ACL_EXPORT void acl_opencl_add_kernel(Index device_key, Index key, Handle kernel) {
  Device& device = device_for(device_key);
  const std::lock_guard<std::mutex> turn(device.turn);
  device.kernels[key] = kernel;
}

// Like acl_hold, with the copy on the device.
ACL_EXPORT Held* acl_opencl_hold(Index device_key, Index digest, const void* data, Index bytes) {
  return hold(digest, [&]() -> Held {
    try {
      const Device& device = device_for(device_key);
      const Memory memory = device.allocate(kReadOnly, bytes);
      check(api.write(device.queue, memory.get(), true, 0, bytes, data, 0, nullptr, nullptr), "");
      return memory;
    } catch (const Failure&) {
      return nullptr;
    }
  });
}

// Something to hold that frees the arena when it goes.
ACL_EXPORT Held* acl_opencl_claim_arena(Index device_key, Index digest) {
  return hold(digest, [&] {
    return Held(&device_for(device_key), [](Device* device) {
      if (owner.is_forked()) return;
      const std::lock_guard<std::mutex> turn(device->turn);
      device->arena.clear();
    });
  });
}

// What the arenas and the held tables take on all devices.
ACL_EXPORT Index acl_opencl_allocated_bytes() { return allocated_bytes; }

}  // namespace acl::cl
