// The custom call that runs a list of OpenCL launches over XLA's host buffers. Python opens the
// devices and builds the kernels, and files them here under digests that plans refer to.
#include <unistd.h>

#include <atomic>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "kernels/cpu/abi.h"
#include "lowering/opencl_api.h"
#include "lowering/pages.h"
#include "xla/ffi/api/ffi.h"

namespace acl {
namespace {

namespace ffi = xla::ffi;

struct Device {
  cl::Handle context, queue;
  bool shares_host_memory;
  std::mutex turn;  // setting a kernel's arguments is not thread-safe
  std::map<Index, cl::Handle> kernels;
};

cl::Api api;
std::atomic<pid_t> owner;  // the process that opened the driver
std::mutex devices_lock;
std::map<Index, Device> devices;

Device& device_for(Index key) {
  const std::lock_guard<std::mutex> lock(devices_lock);
  return devices[key];
}

struct Failure {
  ffi::ErrorCode code;
  std::string message;
};

void check(cl::Status status, const char* step) {
  if (status == 0) return;
  const bool full = cl::is_out_of_memory(status);
  throw Failure{full ? ffi::ErrorCode::kResourceExhausted : ffi::ErrorCode::kInternal,
                std::string(full ? "the OpenCL device is out of memory" : "OpenCL failed") +
                    " while " + step + " (error " + std::to_string(status) + ")"};
}

[[noreturn]] void refuse(const char* cause) {
  throw Failure{ffi::ErrorCode::kFailedPrecondition, cause};
}

// Reads the words that backends/opencl/launch.py wrote.
class PlanReader {
 public:
  explicit PlanReader(ffi::Span<const Index> words) : next_(words.begin()), end_(words.end()) {}

  const Index* words(Index count) {
    if (count < 0 || count > end_ - next_) refuse("the OpenCL plan is damaged");
    return (next_ += count) - count;
  }
  Index word() { return *words(1); }

 private:
  const Index *next_, *end_;
};

// The device's view of the call's buffers: the arguments, then the results.
class Buffers {
 public:
  explicit Buffers(const Device& device) : device_(device) {}
  Buffers(const Buffers&) = delete;
  ~Buffers() {
    if (!finished_) api.finish(device_.queue);  // XLA frees the host memory once we return
    for (const Entry& entry : entries_) {
      if (entry.owned) api.release_buffer(entry.handle);
    }
  }

  void add(void* host, std::size_t bytes, bool is_input, bool is_written) {
    const bool shared = device_.shares_host_memory;
    const cl::Flags flags =
        (is_written ? cl::kReadWrite : cl::kReadOnly) | (shared ? cl::kUseHostPointer : 0);
    cl::Status status = 0;
    const cl::Handle handle =
        api.create_buffer(device_.context, flags, bytes, shared ? host : nullptr, &status);
    check(status, "allocating a buffer");
    entries_.push_back({handle, host, bytes, true});
    if (is_input && !shared) {
      check(api.write(device_.queue, handle, false, 0, bytes, host, 0, nullptr, nullptr),
            "uploading");
    }
  }

  // An argument that is passed twice, or that a result replaces, must stay one OpenCL buffer.
  bool add_alias(void* host) {
    for (Entry entry : entries_) {
      if (entry.host != host) continue;
      entry.owned = false;
      entries_.push_back(entry);
      return true;
    }
    return false;
  }

  const cl::Handle& handle(Index index) const {
    if (index < 0 || index >= Index(entries_.size())) refuse("the OpenCL plan is damaged");
    return entries_[index].handle;
  }

  void download_from(std::size_t first) {
    for (std::size_t i = first; i < entries_.size(); ++i) {
      const auto [handle, host, bytes, owned] = entries_[i];
      cl::Status status = 0;
      if (device_.shares_host_memory) {
        void* mapped = api.map(device_.queue, handle, false, cl::kMapRead, 0, bytes, 0, nullptr,
                               nullptr, &status);
        if (status == 0) status = api.unmap(device_.queue, handle, mapped, 0, nullptr, nullptr);
      } else {
        status = api.read(device_.queue, handle, false, 0, bytes, host, 0, nullptr, nullptr);
      }
      check(status, "downloading");
    }
    check(api.finish(device_.queue), "running");
    finished_ = true;
  }

 private:
  struct Entry {
    cl::Handle handle;
    void* host;
    std::size_t bytes;
    bool owned;
  };

  const Device& device_;
  std::vector<Entry> entries_;
  bool finished_ = false;
};

void launch(Device& device, const Buffers& buffers, PlanReader& plan) {
  const auto kernel = device.kernels.find(plan.word());
  if (kernel == device.kernels.end()) {
    refuse(
        "this process has not built the OpenCL kernel; lower the function here before running it");
  }
  const std::size_t items = plan.word(), group = plan.word();
  const Index count = plan.word();
  for (Index i = 0; i < count; ++i) {
    check(api.set_argument(kernel->second, i, sizeof(cl::Handle), &buffers.handle(plan.word())),
          "passing a buffer");
  }
  const Index words = plan.word();
  check(api.set_argument(kernel->second, count, words * sizeof(Index), plan.words(words)),
        "passing a plan");
  check(api.launch(device.queue, kernel->second, 1, nullptr, &items, &group, 0, nullptr, nullptr),
        "launching");
}

void run_plan(ffi::RemainingArgs args, ffi::RemainingRets results, PlanReader plan) {
  if (owner != 0 && owner != getpid()) {
    refuse("OpenCL was opened before this process was forked; use the 'spawn' start method");
  }
  Device& device = device_for(plan.word());
  const std::lock_guard<std::mutex> turn(device.turn);
  if (!device.queue) refuse("this process has not opened the OpenCL device that the program needs");

  std::vector<ffi::AnyBuffer> outputs;
  for (std::size_t i = 0; i < results.size(); ++i)
    outputs.push_back(**results.get<ffi::AnyBuffer>(i));
  Buffers buffers(device);
  for (std::size_t i = 0; i < args.size(); ++i) {
    const ffi::AnyBuffer input = *args.get<ffi::AnyBuffer>(i);
    bool is_written = false;
    for (const ffi::AnyBuffer& output : outputs)
      is_written |= output.untyped_data() == input.untyped_data();
    if (!buffers.add_alias(input.untyped_data())) {
      buffers.add(input.untyped_data(), input.size_bytes(), true, is_written);
    }
  }
  for (const ffi::AnyBuffer& output : outputs) {
    if (buffers.add_alias(output.untyped_data())) continue;
    ask_for_huge_pages(output.untyped_data(), output.size_bytes());
    buffers.add(output.untyped_data(), output.size_bytes(), false, true);
  }
  for (Index launches = plan.word(); launches > 0; --launches) launch(device, buffers, plan);
  buffers.download_from(args.size());
}

ffi::Error run(ffi::RemainingArgs args, ffi::RemainingRets results, ffi::Span<const Index> plan) {
  try {
    run_plan(args, results, PlanReader(plan));
    return ffi::Error::Success();
  } catch (const Failure& failure) {
    return ffi::Error(failure.code, "acl_jax: " + failure.message);
  }
}

}  // namespace

ACL_EXPORT XLA_FFI_Error* acl_opencl_handler(XLA_FFI_CallFrame* frame) {
  static auto* handler = ffi::Ffi::Bind()
                             .RemainingArgs()
                             .RemainingRets()
                             .Attr<ffi::Span<const Index>>("plan")
                             .To(run)
                             .release();
  return handler->Call(frame);
}

// `library` is any shared library that links the OpenCL loader.
ACL_EXPORT int acl_opencl_load(const char* library) {
  owner = getpid();
  return api.load(library);
}

ACL_EXPORT void acl_opencl_add_device(Index key, cl::Handle context, cl::Handle queue,
                                      int shares_host_memory) {
  Device& device = device_for(key);
  const std::lock_guard<std::mutex> turn(device.turn);
  device.context = context, device.queue = queue, device.shares_host_memory = shares_host_memory;
}

ACL_EXPORT void acl_opencl_add_kernel(Index device_key, Index key, cl::Handle kernel) {
  Device& device = device_for(device_key);
  const std::lock_guard<std::mutex> turn(device.turn);
  device.kernels[key] = kernel;
}

}  // namespace acl
