// The custom call that runs a job of CPU kernels on XLA's buffers and thread pool.
#include <vector>

#include "lowering/common/pages.h"
#include "lowering/common/pins.h"
#include "lowering/common/seal.h"
#include "lowering/cpu/isolation.h"
#include "lowering/cpu/job.h"
#include "xla/ffi/api/ffi.h"

namespace acl {
namespace {

constexpr Index kInstructionSets = 4;
constexpr Index kUsualMemories = 64;  // a job with no more needs no allocation

// Never destroyed, because a call can outlive static objects.
Library* const libraries = new Library[kInstructionSets];

ffi::Error run_job(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
                   Pins* pins, Words plan, HeldInputs) {
  const CpuJob job(plan.begin());
  const Index count = job.header().memories;
  void* few[kUsualMemories];
  std::vector<void*> many(count > kUsualMemories ? count : 0);
  void** addresses = many.empty() ? few : many.data();

  Isolation<> isolation;
  for (Index i = 0; i < count; ++i) {
    const Memory& memory = job.memory(i);
    const auto part_of = [&](void* owner) { return static_cast<char*>(owner) + memory.offset; };
    if (memory.owner == kResult) {
      auto result = results.get<ffi::AnyBuffer>(memory.number);
      if (!result.has_value()) return result.error();
      addresses[i] = isolation.result(part_of((*result)->untyped_data()), memory.bytes);
    } else if (memory.owner == kArgument) {
      const auto argument = args.get<ffi::AnyBuffer>(memory.number);
      if (!argument.has_value()) return argument.error();
      addresses[i] = isolation.input(part_of(argument->untyped_data()), memory.bytes);
    } else {
      addresses[i] = isolation.input(part_of(pins->constants[memory.number].get()), memory.bytes);
    }
  }
  for (std::size_t i = 0; i < results.size(); ++i) {
    const ffi::AnyBuffer result = **results.get<ffi::AnyBuffer>(i);
    const bool is_in_place = i < 63 && job.header().in_place >> i & 1;
    if (!is_in_place) ask_for_huge_pages(result.untyped_data(), result.size_bytes());
  }

  Scheduler scheduler(nullptr, pool.num_threads(),
                      [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); });
  if (job.run(libraries[job.header().isa], addresses, scheduler)) return ffi::Error::Success();
  return ffi::Error(ffi::ErrorCode::kResourceExhausted,
                    "acl_jax: out of memory for the scratch space of a kernel");
}

ffi::ErrorOr<std::unique_ptr<Pins>> instantiate(ffi::Dictionary attributes) {
  if (const ffi::Error error = check_seal(attributes); error.failure())
    return ffi::Unexpected(error);
  const CpuJob job(attributes.get<Words>("plan")->begin());
  if (!job.suits(libraries[job.header().isa])) {
    return ffi::Unexpected(ffi::Error(ffi::ErrorCode::kFailedPrecondition,
                                      "acl_jax: a kernel is not loaded; the program was compiled "
                                      "for another CPU or build of acl_jax"));
  }
  return pin(attributes);
}

}  // namespace

ACL_EXPORT XLA_FFI_Error* acl_cpu_handler(XLA_FFI_CallFrame* frame) {
  if (XLA_FFI_Error* failure = register_pins(frame->api)) return failure;
  static auto* handler = ffi::Ffi::Bind()
                             .Ctx<ffi::ThreadPool>()
                             .RemainingArgs()
                             .RemainingRets()
                             .Ctx<ffi::State<Pins>>()
                             .Attr<Words>("plan")
                             .Attr<HeldInputs>("held")
                             .To(run_job)
                             .release();
  return handler->Call(frame);
}

ACL_EXPORT XLA_FFI_Error* acl_cpu_instantiate(XLA_FFI_CallFrame* frame) {
  if (XLA_FFI_Error* failure = register_pins(frame->api)) return failure;
  static auto* handler = ffi::Ffi::BindInstantiate().Attrs().To(instantiate).release();
  return handler->Call(frame);
}

// Runs a job on the calling thread, outside any executable. Returns whether it ran.
ACL_EXPORT int acl_cpu_run(const Index* plan, void* const* addresses) {
  const CpuJob job(plan);
  const Library& library = libraries[job.header().isa];
  Scheduler scheduler(nullptr, 1, nullptr);
  return job.suits(library) && job.run(library, addresses, scheduler);
}

ACL_EXPORT void acl_cpu_install(int isa, const Kernel* kernels) {
  libraries[isa] = sort_kernels(kernels);
}

// The name of the portable library's kernel at `index`, or null past the last.
ACL_EXPORT const char* acl_cpu_kernel_name(int index) {
  return index < int(libraries[0].size()) ? libraries[0][index]->name : nullptr;
}

// The jaxlib whose FFI headers this was built with. Older ones refuse the handlers.
ACL_EXPORT const char* acl_jaxlib_version() { return ACL_JAXLIB_VERSION; }

}  // namespace acl
