// The plugin's functions for compiling and running.
#include <algorithm>

#include "lowering/pjrt/plugin.h"

namespace acl::pjrt {
namespace {

std::mutex retiring;
std::vector<Index>& retired = *new std::vector<Index>;  // see acl_pjrt_take_retired

struct Program {
  Device* device;
  Index number;            // by which Python knows its steps on the host
  std::string assignment;  // as JAX gave it
  std::vector<bool> donates;
  std::vector<int> types;  // these three describe the results
  std::vector<size_t> ranks;
  std::vector<Index> sizes;
  std::unique_ptr<runtime::Executable> executable;

  ~Program() {
    if (cl::owner.is_forked()) return;
    const std::lock_guard<std::mutex> guard(retiring);
    retired.push_back(number);
  }
};

// Both PJRT's loaded executable, and the executable that it gives out.
using Handle = std::shared_ptr<Program>;

struct Compile : Call {
  struct Code : Call {
    Text code;
  };

  Client* own;
  const Code* program;
  Text options;
  Handle* made;

  void run() {
    runtime::require_own_process();
    auto handle = std::make_unique<Handle>();
    const Text code = program->code;
    if (const char* error =
            own->hooks.compile(handle.get(), code.data, code.size, options.data, options.size))
      refuse(error);
    made = handle.release();
  }
};

struct Execute : Call {
  struct Options : Call {
    void* callbacks[4];
    int launch;
    List<Index> kept;  // the arguments that may not be donated this time
  };

  Handle* handle;
  const Options* options;
  Buffer* const* const* arguments;
  size_t devices, count;
  Buffer** const* results;
  Event** done;

  void run() {
    const Program& program = **handle;
    runtime::Stream& stream = program.device->open();
    require_intact(devices == 1 && count == program.donates.size());
    std::vector<runtime::Storage> given;
    for (size_t i = 0; i < count; ++i) {
      if (arguments[0][i]->device != program.device) refuse("an argument is on another device");
      given.push_back(arguments[0][i]->get());
    }
    // Only now, so that a refusal loses no array, and one may be passed twice.
    const auto [kept, kept_count] = options->kept;
    for (size_t i = 0; i < count; ++i) {
      if (!program.donates[i] || std::count(kept, kept + kept_count, i)) continue;
      delete attempt([&] { arguments[0][i]->get(true); });
    }
    const std::vector<runtime::Storage> made = program.executable->run(std::move(given));
    const runtime::Fence fence = stream.mark();
    auto sizes = program.sizes.begin();
    for (size_t i = 0; i < made.size(); sizes += program.ranks[i++]) {
      results[0][i] = new Buffer(program.device, program.types[i],
                                 {sizes, sizes + program.ranks[i]}, made[i], fence);
    }
    if (done) done[0] = new Event{&stream, fence, nullptr};
  }
};

struct Assignment : Call {
  Handle* handle;
  Text bytes;
  void* owner;
  void (*release)(void*);

  void run() {
    bytes = (*handle)->assignment, owner = nullptr, release = [](void*) {};
  }
};

struct Shapes : Call {
  Handle* handle;
  size_t count;
  const Index* sizes;
  const size_t* ranks;

  void run() {
    count = (*handle)->ranks.size(), sizes = (*handle)->sizes.data(),
    ranks = (*handle)->ranks.data();
  }
};

Handle* another(Handle& handle) { return new Handle(handle); }
std::string_view name_of(Handle&) { return "acl_jax"; }
size_t count_results(Handle& handle) { return handle->types.size(); }
const auto& types_of(Handle& handle) { return handle->types; }
List<Device*> listed_device(Handle& handle) { return {&handle->device->self, 1}; }

List<int> replica_and_partition(Handle&) {
  static constexpr int kFirst[] = {0, 0};
  return {kFirst, 1};
}

}  // namespace

void add_executable_functions(Table& table) {
  table.set<Compile>(kClientCompile);
  table.set<Execute>(kLoadedExecutableExecute);
  for (Slot slot : {kExecutableDestroy, kLoadedExecutableDestroy}) table.set<Destroy<Handle>>(slot);
  table.set<Getter<Handle, Handle*, another>>(kLoadedExecutableGetExecutable);
  table.set<Getter<Handle, List<Device*>, listed_device>>(kLoadedExecutableAddressableDevices);
  table.set<Getter<Handle, List<int>, replica_and_partition>>(
      kLoadedExecutableAddressableDeviceLogicalIds);
  table.set<Assignment>(kLoadedExecutableGetDeviceAssignment);
  table.set<Getter<Handle, Text, name_of>>(kExecutableName);
  for (Slot slot : {kExecutableNumReplicas, kExecutableNumPartitions})
    table.set<Getter<Handle, size_t, constant<Handle, 1>>>(slot);
  table.set<Getter<Handle, size_t, count_results>>(kExecutableNumOutputs);
  table.set<Getter<Handle, List<int>, types_of>>(kExecutableOutputElementTypes);
  table.set<Shapes>(kExecutableOutputDimensions);
}

// Answers the hook `compile`. acl_jax/device/plugin.py writes the words. Returns null, or the text
// of an error.
ACL_EXPORT const char* acl_pjrt_finish(void* request, Device* device, const Index* words,
                                       Index count) {
  thread_local std::string message;
  const std::unique_ptr<Error> error(attempt([&] {
    PlanReader plan(Words(words, count));
    const auto read = [&plan](auto& target) {
      const Words list = plan.list();
      target.assign(list.begin(), list.end());
    };
    const Handle program = std::make_shared<Program>();
    program->device = device, program->number = plan.word();
    read(program->assignment), read(program->donates);
    read(program->types), read(program->ranks), read(program->sizes);
    std::vector<Index> tables, code;
    read(tables), read(code);

    runtime::Stream& stream = device->open();
    std::vector<runtime::Storage> constants;
    // Python frees the tables when this returns, whatever has happened.
    const std::shared_ptr<void> at_end(nullptr, [&](void*) {
      if (!tables.empty()) cl::api.finish(stream.device.queue);
    });
    for (size_t i = 0; i + 1 < tables.size(); i += 2)
      constants.push_back(stream.upload(reinterpret_cast<const void*>(tables[i]), tables[i + 1]));
    program->executable = std::make_unique<runtime::Executable>(
        stream, std::move(code), std::move(constants), client().hooks.run_on_host);
    *static_cast<Handle*>(request) = program;
  }));
  return error ? (message = error->message).c_str() : nullptr;
}

// The number of a program that is gone, or 0. It may go while Python cannot be called.
ACL_EXPORT Index acl_pjrt_take_retired() {
  const std::lock_guard<std::mutex> guard(retiring);
  const Index number = retired.empty() ? 0 : retired.back();
  if (!retired.empty()) retired.pop_back();
  return number;
}

}  // namespace acl::pjrt
