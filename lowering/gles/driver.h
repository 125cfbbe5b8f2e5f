// The OpenGL ES devices. A context belongs to one thread at a time and XLA calls from many, so one
// thread of ours owns them all, and callers take turns to hand it a job.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/cpu/base/abi.h"
#include "lowering/gles/api.h"

namespace acl::gles {

struct Device {
  Handle display, context;
  std::string name;
  bool is_software;
  Index largest_buffer, most_groups;
  std::map<std::string, Name, std::less<>> programs;  // by source
};

// Opens the driver the first time, and lists GPUs first. These throw `Failure`.
const std::vector<Device>& devices();

// Runs `job` on the driver's thread with the device's context current, and waits for it.
void on_device(Index index, const std::function<void(Device&)>& job);

// The rest is for jobs only.
extern Api api;

// A compute shader, built on first use.
Name program(Device& device, std::string_view source);

// Throws if a call has failed since the last check.
void check(const char* step);

}  // namespace acl::gles
