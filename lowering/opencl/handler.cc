// The custom call that runs a job on an OpenCL device, from and to XLA's host buffers.
//
// backends/opencl/backend.py writes the plan. Its buffers are numbered in this order: those that
// are exchanged with the host (arguments, then results that replace none), held tables, the arena.
#include <algorithm>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "lowering/common/launch_list.h"
#include "lowering/common/pages.h"
#include "lowering/common/pins.h"
#include "lowering/common/seal.h"
#include "lowering/common/stopwatch.h"
#include "lowering/cpu/scheduler.h"
#include "lowering/opencl/transfer.h"

namespace acl::cl {
namespace {

constexpr Index kInHostMemory = -1;

void (*build_kernels)(const char* listing);

// A buffer of XLA's, and where the device has it.
struct Exchanged {
  void* host = nullptr;
  std::size_t bytes = 0;
  bool is_result = false;
  Index slot = kInHostMemory;
  Memory memory;
};

std::vector<Exchanged> read_exchanged(PlanReader& plan, ffi::RemainingArgs args,
                                      ffi::RemainingRets results) {
  const Words slots = plan.list(), numbers = plan.list();
  require_intact(numbers.size() == results.size());
  std::vector<Exchanged> buffers(slots.size());
  for (std::size_t i = 0; i < args.size(); ++i) {
    const ffi::AnyBuffer input = *args.get<ffi::AnyBuffer>(i);
    numbered(buffers, i) = {input.untyped_data(), input.size_bytes()};
  }
  for (std::size_t i = 0; i < results.size(); ++i) {
    const ffi::AnyBuffer output = **results.get<ffi::AnyBuffer>(i);
    Exchanged& buffer = numbered(buffers, numbers[i]);
    if (!buffer.host) ask_for_huge_pages(output.untyped_data(), output.size_bytes());
    buffer = {output.untyped_data(), output.size_bytes(), true};
  }
  for (std::size_t i = 0; i < slots.size(); ++i) buffers[i].slot = slots[i];
  return buffers;
}

bool overlap(const Exchanged& a, const Exchanged& b) {
  const auto start = [](const Exchanged& x) { return reinterpret_cast<std::uintptr_t>(x.host); };
  return start(a) < start(b) + b.bytes && start(b) < start(a) + a.bytes;
}

// Lets the device work on XLA's memory. Arguments may be views of one NumPy array, and OpenCL does
// not allow two buffers over the same bytes, so the smaller one shares the buffer or gets a copy.
void share_host_memory(std::vector<Exchanged>& all, Device& device) {
  std::vector<Exchanged*> order, shared;
  for (Exchanged& buffer : all) {
    if (buffer.slot == kInHostMemory) order.push_back(&buffer);
  }
  std::sort(order.begin(), order.end(), [](const Exchanged* a, const Exchanged* b) {
    return std::pair(a->is_result, a->bytes) > std::pair(b->is_result, b->bytes);
  });
  for (Exchanged* buffer : order) {
    const auto other = std::find_if(shared.begin(), shared.end(),
                                    [&](const Exchanged* each) { return overlap(*each, *buffer); });
    if (other == shared.end()) {
      const Flags access = buffer->is_result ? kReadWrite : kReadOnly;
      buffer->memory = device.allocate(access | kUseHostPointer, buffer->bytes, buffer->host);
      shared.push_back(buffer);
    } else if ((*other)->host == buffer->host && (*other)->bytes >= buffer->bytes) {
      buffer->memory = (*other)->memory;
    } else {
      require_intact(!buffer->is_result);  // XLA's results never overlap each other
      buffer->memory = device.allocate(kReadOnly | kCopyHostPointer, buffer->bytes, buffer->host);
    }
  }
}

void enqueue(Device& device, const Launch& launch, const std::vector<Handle>& buffers) {
  std::vector<Handle> own;
  for (const Index number : launch.buffers) own.push_back(numbered(buffers, number));
  device.launch(launch.kernel, launch.groups, launch.group, own, launch.plan);
}

// Mapping is what makes a driver bring the host's copy up to date. It blocks, because a driver may
// refuse to unmap what is not mapped yet.
void synchronize(Device& device, const Exchanged& buffer) {
  Status status = 0;
  void* mapped = api.map(device.queue, buffer.memory.get(), true, kMapRead, 0, buffer.bytes, 0,
                         nullptr, nullptr, &status);
  check(status, "downloading");
  check(api.unmap(device.queue, buffer.memory.get(), mapped, 0, nullptr, nullptr), "downloading");
}

void run_job(Device& device, Scheduler& threads, ffi::RemainingArgs args,
             ffi::RemainingRets results, PlanReader& plan, HeldInputs held) {
  const Words arena = plan.list();
  std::vector<Exchanged> exchanged = read_exchanged(plan, args, results);
  const std::vector<Launch> launches = read_launches(plan);
  Stopwatch watch(plan.word());
  const auto lap = [&](Index part) {
    if (watch.is_running()) check(api.finish(device.queue), "timing"), watch.lap(part);
  };
  device.grow_arena(arena);

  Transfers transfers(device, threads);
  std::vector<Handle> buffers;
  share_host_memory(exchanged, device);
  for (Exchanged& buffer : exchanged) {
    if (buffer.slot != kInHostMemory) {
      const Device::Slot& slot = numbered(device.arena, buffer.slot);
      require_intact(Index(buffer.bytes) <= slot.bytes);
      buffer.memory = slot.memory;
      if (buffers.size() < args.size()) {
        transfers.upload(buffer.memory.get(), buffer.host, buffer.bytes);
      }
    }
    buffers.push_back(buffer.memory.get());
  }
  // The executable's pins keep these alive. The last one is its claim on the arena.
  for (std::size_t i = 1; i + 2 < held.size(); i += 2) buffers.push_back(find_held(held[i]).get());
  for (std::size_t i = 0; i < arena.size(); ++i) buffers.push_back(device.arena[i].memory.get());

  lap(kUploads);
  for (std::size_t i = 0; i < launches.size(); lap(i++)) enqueue(device, launches[i], buffers);
  for (const Exchanged& buffer : exchanged) {
    if (!buffer.is_result) continue;
    if (buffer.slot == kInHostMemory) {
      synchronize(device, buffer);
    } else {
      transfers.download(buffer.memory.get(), buffer.host, buffer.bytes);
    }
  }
  transfers.finish();
  lap(kDownloads);
}

ffi::Error run(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
               Words words, HeldInputs held, std::string_view) {
  return reporting([&] {
    if (owner.is_forked()) {
      refuse("OpenCL was opened before this process was forked; use the 'spawn' start method");
    }
    PlanReader plan(words);
    Device& device = device_for(plan.word());
    const std::lock_guard<std::mutex> turn(device.turn);
    if (!device.queue) refuse("the program was compiled for another OpenCL device or driver");
    Scheduler threads(nullptr, pool.num_threads(),
                      [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); });
    try {
      run_job(device, threads, args, results, plan, held);
    } catch (...) {
      api.finish(device.queue);  // XLA frees the host memory once we return
      device.arena.clear();
      throw;
    }
  });
}

bool has_kernels(Words words) {
  PlanReader plan(words);
  Device& device = device_for(plan.word());
  plan.list(), plan.list(), plan.list();
  const std::vector<Launch> launches = read_launches(plan);
  const std::lock_guard<std::mutex> turn(device.turn);
  return std::all_of(launches.begin(), launches.end(),
                     [&](const Launch& launch) { return device.kernels.count(launch.kernel); });
}

ffi::ErrorOr<std::unique_ptr<Pins>> instantiate(ffi::Dictionary attributes) {
  if (const ffi::Error error = check_seal(attributes); error.failure())
    return ffi::Unexpected(error);
  const auto words = attributes.get<Words>("plan");
  const auto listing = attributes.get<std::string_view>("kernels");
  const ffi::Error error = reporting([&] {
    require_intact(words.has_value() && listing.has_value());
    if (!owner.is_forked() && !has_kernels(*words)) build_kernels(std::string(*listing).c_str());
  });
  if (error.failure()) return ffi::Unexpected(error);
  return pin(attributes);
}

}  // namespace

ACL_EXPORT XLA_FFI_Error* acl_opencl_handler(XLA_FFI_CallFrame* frame) {
  static auto* handler = ffi::Ffi::Bind()
                             .Ctx<ffi::ThreadPool>()
                             .RemainingArgs()
                             .RemainingRets()
                             .Attr<Words>("plan")
                             .Attr<HeldInputs>("held")
                             .Attr<std::string_view>("kernels")
                             .To(run)
                             .release();
  return handler->Call(frame);
}

ACL_EXPORT XLA_FFI_Error* acl_opencl_instantiate(XLA_FFI_CallFrame* frame) {
  if (XLA_FFI_Error* failure = register_pins(frame->api)) return failure;
  static auto* handler = ffi::Ffi::BindInstantiate().Attrs().To(instantiate).release();
  return handler->Call(frame);
}

// `builder` opens the device and builds the kernels that a call's `kernels` attribute lists.
ACL_EXPORT void acl_opencl_set_builder(void (*builder)(const char*)) { build_kernels = builder; }

}  // namespace acl::cl
