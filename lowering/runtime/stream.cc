#include "lowering/runtime/stream.h"

#include <thread>

namespace acl::runtime {
namespace {

constexpr std::size_t kMostInFlight = 64;  // fences; a driver's queue takes memory without limit

}  // namespace

using cl::api;
using cl::check;

void require_own_process() {
  if (cl::owner.is_forked())
    refuse("OpenCL was opened before this process was forked; use the 'spawn' start method");
}

bool has_passed(const Fence& fence) {
  cl::Status status = 0;  // which counts down to zero, or is an error
  if (fence && !cl::owner.is_forked())
    api.describe_event(fence.get(), cl::kEventStatus, sizeof status, &status, nullptr);
  return status <= 0;
}

void wait_for(const Fence& fence) {
  require_own_process();
  if (const cl::Handle event = fence.get()) check(api.wait(1, &event), "running");
}

Stream::Stream(cl::Device& device, Index limit, Index block_limit, bool shares_host_memory)
    : device(device), pool(device, limit, block_limit), shares_host_memory(shares_host_memory) {
  std::thread([this] { serve_waiting(); }).detach();
}

Fence Stream::mark() {
  cl::Handle event = nullptr;
  check(api.mark(device.queue, 0, nullptr, &event), "running");
  const Fence fence(event, [](cl::Handle own) {
    if (!cl::owner.is_forked()) api.release_event(own);
  });
  check(api.flush(device.queue), "running");
  Fence oldest;
  {
    const std::lock_guard<std::mutex> guard(lock_);
    in_flight_.push_back(fence);
    if (in_flight_.size() > kMostInFlight)
      oldest = std::move(in_flight_.front()), in_flight_.pop_front();
  }
  if (!has_passed(oldest)) wait_for(oldest);
  return fence;
}

void Stream::after(Fence fence, std::function<void()> then) {
  const std::lock_guard<std::mutex> guard(lock_);
  waiting_.emplace_back(std::move(fence), std::move(then));
  changed_.notify_all();
}

// A driver's own callbacks can come milliseconds late.
void Stream::serve_waiting() {
  std::unique_lock<std::mutex> guard(lock_);
  for (;;) {
    changed_.wait(guard, [this] { return !waiting_.empty(); });
    {
      const auto [fence, then] = std::move(waiting_.front());
      guard.unlock();
      if (const cl::Handle event = fence.get()) api.wait(1, &event);
      then();
    }
    guard.lock();
    waiting_.pop_front();
    changed_.notify_all();
  }
}

void Stream::drain() {
  api.finish(device.queue);
  std::unique_lock<std::mutex> guard(lock_);
  changed_.wait(guard, [this] { return waiting_.empty(); });
}

Storage Stream::upload(const void* host, Index bytes) {
  const Storage storage = pool.take(bytes);
  if (!storage) return storage;
  check(api.write(device.queue, storage->memory.get(), false, 0, bytes, host, 0, nullptr, nullptr),
        "uploading");
  return storage;
}

void Stream::download(const Storage& storage, void* host, Index bytes) {
  if (bytes == 0) return;
  require_intact(storage != nullptr);
  check(api.read(device.queue, storage->memory.get(), false, 0, bytes, host, 0, nullptr, nullptr),
        "downloading");
}

Storage Stream::copy(const Storage& storage, Index bytes) {
  const Storage result = pool.take(bytes);
  if (!result) return result;
  check(api.copy(device.queue, storage->memory.get(), result->memory.get(), 0, 0, bytes, 0, nullptr,
                 nullptr),
        "copying");
  return result;
}

}  // namespace acl::runtime
