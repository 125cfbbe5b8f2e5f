// The custom call that runs a CPU kernel on XLA's buffers and thread pool.
#include <string>
#include <string_view>

#include "lowering/common/pages.h"
#include "lowering/common/pins.h"
#include "lowering/common/seal.h"
#include "lowering/cpu/isolation.h"
#include "lowering/cpu/scheduler.h"
#include "xla/ffi/api/ffi.h"

namespace acl {
namespace {

constexpr Index kInstructionSets = 4;
constexpr Index kMaxBuffers = 32;

const Kernel* libraries[kInstructionSets];

// What backends/cpu/backend.py puts before the kernel's own plan.
struct Header {
  Index isa, inputs;
  Index absent;    // a bit for each input that is no argument: a held constant, or null
  Index in_place;  // a bit for each result that shares an argument's buffer
};

const Kernel* find_kernel(Index isa, std::string_view name) {
  const Kernel* kernel = isa >= 0 && isa < kInstructionSets ? libraries[isa] : nullptr;
  while (kernel && name != kernel->name) kernel = kernel->next;
  return kernel;
}

ffi::Error mismatch(std::string_view name, const char* cause) {
  return ffi::Error(ffi::ErrorCode::kFailedPrecondition,
                    "acl_jax: kernel " + std::string(name) + " " + cause +
                        "; the program was compiled for another CPU or build of acl_jax");
}

ffi::Error run_kernel(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
                      std::string_view name, Words plan, HeldInputs held) {
  if (plan.size() * sizeof(Index) < sizeof(Header)) return mismatch(name, "has no plan");
  const Header header{plan[0], plan[1], plan[2], plan[3]};
  const Kernel* kernel = find_kernel(header.isa, name);
  if (!kernel) return mismatch(name, "is not loaded");
  if ((plan.size() - kSealWords) * sizeof(Index) != sizeof(Header) + kernel->plan_bytes ||
      header.inputs < 0 || header.inputs + Index(results.size()) > kMaxBuffers) {
    return mismatch(name, "got a plan of the wrong size");
  }

  void* buffers[kMaxBuffers] = {};
  Isolation<> isolation;
  for (Index input = 0, next = 0; input < header.inputs; ++input) {
    if (header.absent >> input & 1) continue;
    const auto argument = args.get<ffi::AnyBuffer>(next++);
    if (!argument.has_value()) return argument.error();
    buffers[input] = isolation.input(argument->untyped_data(), argument->size_bytes());
  }
  for (std::size_t i = 1; i < held.size(); i += 2) {
    void* constant = find_held(held[i]).get();
    if (!constant || held[i - 1] < 0 || held[i - 1] >= header.inputs) return not_held();
    buffers[held[i - 1]] = constant;
  }
  for (std::size_t i = 0; i < results.size(); ++i) {
    auto result = results.get<ffi::AnyBuffer>(i);
    if (!result.has_value()) return result.error();
    buffers[header.inputs + i] =
        isolation.result((*result)->untyped_data(), (*result)->size_bytes());
    if (!(header.in_place >> i & 1)) {
      ask_for_huge_pages((*result)->untyped_data(), (*result)->size_bytes());
    }
  }

  Scheduler scheduler(buffers, pool.num_threads(),
                      [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); });
  kernel->run(plan.begin() + sizeof(Header) / sizeof(Index), scheduler);
  if (scheduler.out_of_memory()) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted,
                      "acl_jax: out of memory for the scratch space of " + std::string(name));
  }
  return ffi::Error::Success();
}

ffi::ErrorOr<std::unique_ptr<Pins>> instantiate(ffi::Dictionary attributes) {
  if (const ffi::Error error = check_seal(attributes); error.failure())
    return ffi::Unexpected(error);
  return pin(attributes);
}

}  // namespace

ACL_EXPORT XLA_FFI_Error* acl_cpu_handler(XLA_FFI_CallFrame* frame) {
  static auto* handler = ffi::Ffi::Bind()
                             .Ctx<ffi::ThreadPool>()
                             .RemainingArgs()
                             .RemainingRets()
                             .Attr<std::string_view>("kernel")
                             .Attr<Words>("plan")
                             .Attr<HeldInputs>("held")
                             .To(run_kernel)
                             .release();
  return handler->Call(frame);
}

ACL_EXPORT XLA_FFI_Error* acl_cpu_instantiate(XLA_FFI_CallFrame* frame) {
  if (XLA_FFI_Error* failure = register_pins(frame->api)) return failure;
  static auto* handler = ffi::Ffi::BindInstantiate().Attrs().To(instantiate).release();
  return handler->Call(frame);
}

// Runs a kernel on the calling thread, outside any compiled program. Returns whether it ran.
ACL_EXPORT int acl_cpu_run(int isa, const char* name, const Index* plan, int words,
                           void* const* buffers) {
  const Kernel* kernel = find_kernel(isa, name);
  if (!kernel || kernel->plan_bytes != words * sizeof(Index)) return false;
  Scheduler scheduler(buffers, 1, nullptr);
  kernel->run(plan, scheduler);
  return !scheduler.out_of_memory();
}

ACL_EXPORT void acl_cpu_install(int isa, const Kernel* kernels) { libraries[isa] = kernels; }

// The name of the portable library's kernel at `index`, or null past the last.
ACL_EXPORT const char* acl_cpu_kernel_name(int index) {
  const Kernel* kernel = libraries[0];
  for (; kernel && index > 0; --index) kernel = kernel->next;
  return kernel ? kernel->name : nullptr;
}

// The jaxlib whose FFI headers this was built with. Older ones refuse the handlers.
ACL_EXPORT const char* acl_jaxlib_version() { return ACL_JAXLIB_VERSION; }

}  // namespace acl
