// The custom call that runs a job on XLA's CUDA stream and buffers. The driver is looked up at run
// time, so the build needs no CUDA. backends/cuda/backend.py writes the plan.
#include <dlfcn.h>

#include <cstdint>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "lowering/common/launch_list.h"

namespace acl::cuda {
namespace {

using Handle = void*;
using Status = int;

template <class Function>
void find(void* library, Function& function, const char* name) {
  reinterpret_cast<void*&>(function) = library ? dlsym(library, name) : nullptr;
  if (!function) refuse(std::string("the CUDA driver, or its ") + name + ", was not found");
}

struct Api {
  Status (*describe)(Status, const char** text);
  Status (*context_of)(Handle stream, Handle* context);
  Status (*push_context)(Handle context);
  Status (*pop_context)(Handle* context);
  Status (*load_module)(Handle* module, const void* image);
  Status (*get_function)(Handle* function, Handle module, const char* name);
  Status (*launch)(Handle function, unsigned groups, unsigned, unsigned, unsigned group, unsigned,
                   unsigned, unsigned shared_bytes, Handle stream, const void** arguments, void**);

  Api() {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    find(library, describe, "cuGetErrorString");
    find(library, context_of, "cuStreamGetCtx");
    find(library, push_context, "cuCtxPushCurrent_v2");
    find(library, pop_context, "cuCtxPopCurrent_v2");
    find(library, load_module, "cuModuleLoadData");
    find(library, get_function, "cuModuleGetFunction");
    find(library, launch, "cuLaunchKernel");
  }
};

const Api& api() {
  static const Api loaded;
  return loaded;
}

void check(Status status, const char* step) {
  if (status == 0) return;
  constexpr Status kOutOfMemory = 2;
  const char* text = nullptr;
  api().describe(status, &text);
  throw Failure{
      status == kOutOfMemory ? ffi::ErrorCode::kResourceExhausted : ffi::ErrorCode::kInternal,
      std::string("CUDA failed while ") + step + ": " + (text ? text : "unknown error")};
}

// Makes a context the thread's current one for a while.
class CurrentContext {
 public:
  explicit CurrentContext(Handle context) {
    check(api().push_context(context), "entering the stream's context");
  }
  CurrentContext(const CurrentContext&) = delete;
  ~CurrentContext() {
    Handle popped = nullptr;
    api().pop_context(&popped);
  }
};

struct Kernel {
  Handle context = nullptr, function = nullptr;
};

Kernel load_kernel(Handle stream, Words image, Words name) {
  Kernel kernel;
  check(api().context_of(stream, &kernel.context), "finding the stream's context");
  const CurrentContext current(kernel.context);
  const std::string text(reinterpret_cast<const char*>(name.begin()), name.size() * sizeof(Index));
  Handle module = nullptr;
  check(api().load_module(&module, image.begin()), "loading a program");
  check(api().get_function(&kernel.function, module, text.c_str()), "finding a kernel");
  return kernel;
}

// A plan starts with its kernels: a digest, a compiled program and a name for each. A device loads
// each once. Loading can wait for the device, so no lock is held meanwhile.
std::vector<Kernel> read_kernels(PlanReader& plan, Handle stream, int device) {
  static auto& lock = *new std::mutex;
  static auto& loaded = *new std::map<std::pair<int, Index>, Kernel>;
  std::vector<Kernel> kernels;
  for (Index left = plan.word(); left > 0; --left) {
    const std::pair<int, Index> key(device, plan.word());
    const Words image = plan.list(), name = plan.list();
    std::unique_lock<std::mutex> guard(lock);
    auto found = loaded.find(key);
    if (found == loaded.end()) {
      guard.unlock();
      const Kernel kernel = load_kernel(stream, image, name);
      guard.lock();
      found = loaded.emplace(key, kernel).first;
    }
    kernels.push_back(found->second);
  }
  return kernels;
}

// XLA initializes all of an executable's calls before it runs any. Loading later could wait for
// ever behind a collective that is waiting for this device.
ffi::Error initialize(Handle stream, std::int32_t device, Words words) {
  return reporting([&] {
    PlanReader plan(words);
    read_kernels(plan, stream, device);
  });
}

// This only launches, so XLA may record it in a command buffer.
void run_job(Handle stream, int device, const std::vector<void*>& buffers, PlanReader plan) {
  const std::vector<Kernel> kernels = read_kernels(plan, stream, device);
  const CurrentContext current(numbered(kernels, 0).context);
  std::vector<const void*> arguments;
  for (const Launch& launch : read_launches(plan)) {
    if (launch.groups >> 31) refuse("the array is too large for one CUDA launch");
    arguments.clear();
    for (const Index number : launch.buffers) arguments.push_back(&numbered(buffers, number));
    arguments.push_back(launch.plan.begin());
    check(api().launch(numbered(kernels, launch.kernel).function, launch.groups, 1, 1, launch.group,
                       1, 1, 0, stream, arguments.data(), nullptr),
          "launching");
  }
}

ffi::Error run(Handle stream, std::int32_t device, ffi::RemainingArgs args,
               ffi::RemainingRets results, Words plan) {
  return reporting([&] {
    std::vector<void*> buffers;
    for (std::size_t i = 0; i < args.size(); ++i) {
      buffers.push_back(args.get<ffi::AnyBuffer>(i)->untyped_data());
    }
    for (std::size_t i = 0; i < results.size(); ++i) {
      buffers.push_back((*results.get<ffi::AnyBuffer>(i))->untyped_data());
    }
    run_job(stream, device, buffers, PlanReader(plan));
  });
}

}  // namespace

ACL_EXPORT XLA_FFI_Error* acl_cuda_initialize(XLA_FFI_CallFrame* frame) {
  static auto* handler = ffi::Ffi::BindInitialize()
                             .Ctx<ffi::PlatformStream<Handle>>()
                             .Ctx<ffi::DeviceOrdinal>()
                             .Attr<Words>("plan")
                             .To(initialize)
                             .release();
  return handler->Call(frame);
}

ACL_EXPORT XLA_FFI_Error* acl_cuda_handler(XLA_FFI_CallFrame* frame) {
  static auto* handler = ffi::Ffi::Bind()
                             .Ctx<ffi::PlatformStream<Handle>>()
                             .Ctx<ffi::DeviceOrdinal>()
                             .RemainingArgs()
                             .RemainingRets()
                             .Attr<Words>("plan")
                             .To(run, {ffi::Traits::kCmdBufferCompatible})
                             .release();
  return handler->Call(frame);
}

}  // namespace acl::cuda
