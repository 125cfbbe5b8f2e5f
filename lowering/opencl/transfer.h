// Copies between XLA's buffers and a device with memory of its own, through its staging memory.
#pragma once

#include <algorithm>
#include <cstring>
#include <new>
#include <vector>

#include "lowering/cpu/scheduler.h"
#include "lowering/opencl/device.h"

namespace acl::cl {

class Transfers {
 public:
  Transfers(Device& device, Scheduler& threads) : device_(device), threads_(threads) {}

  // The device takes each piece while the next one is being staged.
  void upload(Handle buffer, const void* host, std::size_t bytes) {
    for (std::size_t at = 0; at < bytes; at += kPiece) {
      const std::size_t size = std::min(kPiece, bytes - at);
      char* staged = reserve(size);
      copy({staged, static_cast<const char*>(host) + at, size});
      check(api.write(device_.queue, buffer, false, at, size, staged, 0, nullptr, nullptr),
            "uploading");
      check(api.flush(device_.queue), "uploading");
    }
  }

  // The host has the values after `finish`.
  void download(Handle buffer, void* host, std::size_t bytes) {
    for (std::size_t at = 0; at < bytes; at += kPiece) {
      const std::size_t size = std::min(kPiece, bytes - at);
      char* staged = reserve(size);
      check(api.read(device_.queue, buffer, false, at, size, staged, 0, nullptr, nullptr),
            "downloading");
      arriving_.push_back({static_cast<char*>(host) + at, staged, size});
    }
  }

  void finish() {
    check(api.finish(device_.queue), "running");
    for (const Copy& piece : arriving_) copy(piece);
    arriving_.clear(), used_ = 0;
  }

 private:
  static constexpr std::size_t kPiece = 4 << 20, kThreadShare = 256 << 10;

  struct Copy {
    char* to;
    const char* from;
    std::size_t bytes;
  };

  char* reserve(std::size_t bytes) {
    if (used_ + bytes > Device::kStagingBytes) finish();
    char* start = device_.staging() + used_;
    used_ += (bytes + 255) / 256 * 256;
    return start;
  }

  void copy(const Copy& whole) {
    const auto share = [](const void* closure, Index item, void*) {
      const auto [to, from, bytes] = *static_cast<const Copy*>(closure);
      const std::size_t at = item * kThreadShare;
      std::memcpy(to + at, from + at, std::min(kThreadShare, bytes - at));
    };
    threads_.spread(threads_, (whole.bytes + kThreadShare - 1) / kThreadShare, 0, share, &whole);
    if (threads_.out_of_memory()) throw std::bad_alloc();
  }

  Device& device_;
  Scheduler& threads_;
  std::size_t used_ = 0;
  std::vector<Copy> arriving_;
};

}  // namespace acl::cl
