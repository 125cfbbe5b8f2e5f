#include "lowering/gles/driver.h"

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <optional>
#include <system_error>
#include <thread>
#include <utility>

#include "lowering/common/driver_owner.h"
#include "lowering/common/plan_reader.h"

namespace acl::gles {

Api api;

namespace {

using ffi::ErrorCode;

constexpr char kRemedy[] =
    "install your GPU's EGL driver, or Mesa's software one: Debian's libegl1 and libgl1-mesa-dri";

// A thread that runs one caller's job at a time, and hands back what the job throws.
class Worker {
 public:
  Worker() : thread_([this] { serve(); }) {}

  void run(const std::function<void()>& job, bool is_last = false) {
    const std::lock_guard<std::mutex> turn(turn_);
    std::unique_lock<std::mutex> lock(lock_);
    if (stopped_) refuse("OpenGL ES has been closed, because the process is exiting");
    job_ = &job, stopped_ = is_last;
    changed_.notify_all();
    changed_.wait(lock, [this] { return !job_; });
    if (is_last) thread_.join();
    if (thrown_) std::rethrow_exception(std::exchange(thrown_, nullptr));
  }

 private:
  void serve() {
    std::unique_lock<std::mutex> lock(lock_);
    do {
      changed_.wait(lock, [this] { return job_; });
      try {
        (*job_)();
      } catch (...) {
        thrown_ = std::current_exception();
      }
      job_ = nullptr;
      changed_.notify_all();
    } while (!stopped_);
  }

  std::mutex turn_, lock_;
  std::condition_variable changed_;
  const std::function<void()>* job_ = nullptr;
  std::exception_ptr thrown_;
  bool stopped_ = false;
  std::thread thread_;
};

std::optional<Device> open_device(Enum platform, Handle native) {
  const Int wanted[] = {egl::kSurfaceType, 0, egl::kRenderableType, egl::kEs3Bit, egl::kNone};
  const Int version[] = {egl::kMajorVersion, 3, egl::kMinorVersion, 1, egl::kNone};
  Device device{};
  Handle config = nullptr;  // stays null where the driver has none, and needs none
  Int count = 0;
  device.display = api.get_display(platform, native, nullptr);
  if (!device.display || !api.initialize(device.display, nullptr, nullptr)) return {};
  api.bind_api(egl::kEsApi);
  api.choose_config(device.display, wanted, &config, 1, &count);
  device.context = api.create_context(device.display, config, nullptr, version);
  if (!device.context) return {};
  if (!api.make_current(device.display, nullptr, nullptr, device.context)) {
    api.destroy_context(device.display, device.context);
    return {};
  }

  const auto text = [](const char* given) { return std::string(given ? given : "unknown"); };
  device.name = text(api.get_string(kRenderer)) + ", " + text(api.get_string(kVersion));
  for (const char* software : {"llvmpipe", "softpipe", "SwiftShader"}) {
    device.is_software |= device.name.find(software) != std::string::npos;
  }
  api.get_integer64(kMaxStorageBlockSize, &device.largest_buffer);
  api.get_indexed_integer(kMaxGroupCount, 0, &count);
  device.most_groups = count;
  api.make_current(device.display, nullptr, nullptr, nullptr);
  return device;
}

// Neither platform needs a window system.
std::vector<Device> open_devices() {
  constexpr Int kMostDevices = 64;
  Handle natives[kMostDevices];
  Int count = 0;
  if (!api.query_devices || !api.query_devices(kMostDevices, natives, &count)) count = 0;
  std::vector<Device> found;
  const auto add = [&found](Enum platform, Handle native) {
    if (auto device = open_device(platform, native)) found.push_back(*std::move(device));
  };
  for (Int i = 0; i < count; ++i) add(egl::kDevicePlatform, natives[i]);
  if (found.empty()) add(egl::kSurfacelessPlatform, nullptr);
  std::stable_partition(found.begin(), found.end(), [](const Device& d) { return !d.is_software; });
  return found;
}

struct Driver {
  Worker worker;
  std::vector<Device> devices;
  const Device* current = nullptr;
};

DriverOwner owner;
Driver& driver();

// Lets a running job finish and refuses later ones, before the driver's own exit handlers run.
void close_driver() {
  if (owner.is_forked()) return;
  const auto release = [&open = driver()] {
    if (open.current) api.make_current(open.current->display, nullptr, nullptr, nullptr);
    for (const Device& device : open.devices) api.destroy_context(device.display, device.context);
    api.release_thread();
  };
  driver().worker.run(release, /*is_last=*/true);
}

// Null if there is no EGL. The driver is never freed: XLA's threads may outlive static objects.
Driver* open_driver() try {
  if (!api.load()) return nullptr;
  auto* opened = new Driver;
  owner.claim();
  opened->worker.run([opened] { opened->devices = open_devices(); });
  std::atexit(close_driver);
  return opened;
} catch (const std::system_error& error) {
  throw Failure{ErrorCode::kResourceExhausted,
                std::string("cannot start the thread for OpenGL ES: ") + error.what()};
}

Driver& driver() {
  if (owner.is_forked()) {
    refuse(
        "OpenGL ES was opened before this process was forked, and its driver does not survive "
        "that; use the 'spawn' start method, or fork before the first OpenGL ES call");
  }
  static Driver* const opened = open_driver();
  if (!opened) refuse(std::string("libEGL.so.1 is missing or too old; ") + kRemedy);
  return *opened;
}

}  // namespace

const std::vector<Device>& devices() {
  const std::vector<Device>& found = driver().devices;
  if (found.empty()) refuse(std::string("EGL has no OpenGL ES 3.1 device; ") + kRemedy);
  return found;
}

void on_device(Index index, const std::function<void(Device&)>& job) {
  if (index < 0 || index >= Index(devices().size())) {
    refuse("this machine has no device gles:" + std::to_string(index));
  }
  Driver& open = driver();
  open.worker.run([&, &device = open.devices[index]] {
    if (open.current != &device) {
      open.current = nullptr;
      if (!api.make_current(device.display, nullptr, nullptr, device.context)) {
        refuse("the OpenGL ES context of " + device.name + " has been lost");
      }
      open.current = &device;
    }
    job(device);
  });
}

Name program(Device& device, std::string_view source) {
  const auto known = device.programs.find(source);
  if (known != device.programs.end()) return known->second;
  std::string text(source);
  const char* start = text.c_str();
  const Name built = api.create_program(kComputeShader, 1, &start);
  check("building a shader");
  Int is_linked = 0;
  api.get_program_integer(built, kLinkStatus, &is_linked);
  if (is_linked) return device.programs[std::move(text)] = built;
  char log[4096] = "";
  api.get_program_log(built, sizeof log, nullptr, log);
  api.delete_program(built);
  throw Failure{ErrorCode::kInternal, device.name + " could not build a shader: " + log};
}

void check(const char* step) {
  const Enum error = api.get_error();
  if (error == 0) return;
  // A driver may hold one flag for each kind of error, and these must not fail the next call.
  for (int kinds = 8; kinds > 0 && api.get_error() != 0;) --kinds;
  const bool full = error == kOutOfMemory;
  throw Failure{full ? ErrorCode::kResourceExhausted : ErrorCode::kInternal,
                std::string(full ? "the OpenGL ES device is out of memory" : "OpenGL ES failed") +
                    " while " + step + " (error " + std::to_string(error) + ")"};
}

}  // namespace acl::gles
