// The plugin's table of functions, and those for errors, the client, devices and memories.
#include <cstring>

#include "lowering/pjrt/plugin.h"

namespace acl::pjrt {
namespace {

struct Nothing : Call {
  void run() {}
};

struct Unimplemented : Call {
  void run() { throw Failure{ffi::ErrorCode::kUnimplemented, "the OpenCL device cannot do this"}; }
};

struct NamedValue : Call {
  Text name;
  int type;
  List<Index> value;
};

// JAX writes the newest StableHLO that both it and the plugin know, and Python reads it back.
struct PluginAttributes : Call {
  List<NamedValue> attributes;

  void run() {
    constexpr int kListOfIntegers = 2;
    static constexpr char kName[] = "stablehlo_current_version";
    static constexpr Index kVersion[] = {1, 9999, 0};
    static const NamedValue version{
        {sizeof(NamedValue), nullptr}, {kName, sizeof kName - 1}, kListOfIntegers, {kVersion, 3}};
    attributes.data = &version, attributes.size = 1;
  }
};

struct CreateClient : Call {
  void* options_and_store[6];
  Client* made;

  void run() { made = &client(); }
};

struct LookupDevice : Call {
  Client* own;
  int id;
  Device* device;

  void run() {
    for (Device* each : own->devices) {
      if (each->id == id) return void(device = each);
    }
    throw Failure{ffi::ErrorCode::kInvalidArgument, "no OpenCL device " + std::to_string(id)};
  }
};

struct NoDescribedAttributes : Call {
  Device* device;
  size_t count;
  const NamedValue* attributes;

  void run() { count = 0, attributes = nullptr; }
};

struct NoAttributes : Call {
  Device* device;
  List<NamedValue> attributes;
  void* owner;
  void (*release)(void*);

  void run() {
    attributes.data = nullptr, attributes.size = 0, owner = nullptr, release = [](void*) {};
  }
};

struct MemoryStats : Call {
  struct Optional {
    Index value;
    bool is_set;
  };

  Device* device;
  Index in_use;
  Optional peak, allocations, largest, limit, unknown[4], held;

  void run() {
    runtime::require_own_process();
    runtime::Stream* stream = device->stream;
    const auto usage = stream ? stream->pool.usage() : runtime::Pool::Usage{};
    std::memset(&in_use, 0, struct_size - sizeof(Call) - sizeof device);  // later ones grow
    in_use = usage.in_use, peak = {usage.peak, true}, allocations = {usage.allocations, true};
    largest = {usage.largest, true}, held = {usage.held, true};
    if (stream) limit = {stream->pool.limit, true};
  }
};

std::string_view message_of(Error& error) { return error.message; }
int code_of(Error& error) { return error.code; }
std::string_view platform_name(Client&) { return "opencl"; }
std::string_view platform_version(Client&) { return "acl_jax"; }
const auto& devices_of(Client& own) { return own.devices; }
const auto& memories_of(Client& own) { return own.memories; }
int id_of(Device& device) { return device.id; }
std::string_view kind_of(Device& device) { return device.kind; }
std::string_view name_of(Device& device) { return device.name; }
Device* itself(Device& device) { return &device; }
Memory* memory_of(Device& device) { return &device.memory; }
List<Memory*> listed_memory(Device& device) { return {&device.own_memory, 1}; }
int memory_id(Memory& memory) { return memory.device->id; }
std::string_view memory_kind(Memory&) { return "device"; }
List<Device*> listed_device(Memory& memory) { return {&memory.device->self, 1}; }

Table make_table() {
  Table table{{sizeof(Table), nullptr}, {sizeof(Call) + 2 * sizeof(int), nullptr}, 0, 115, {}};
  for (int slot = 0; slot < kSlots; ++slot) table.set<Unimplemented>(Slot(slot));
  for (Slot slot : {kPluginInitialize, kClientDestroy, kErrorForEachPayload})
    table.set<Nothing>(slot);
  table.set<Destroy<Error>>(kErrorDestroy);
  table.set<Getter<Error, Text, message_of>>(kErrorMessage);
  table.set<Getter<Error, int, code_of>>(kErrorGetCode);
  table.set<PluginAttributes>(kPluginAttributes);

  table.set<CreateClient>(kClientCreate);
  table.set<Getter<Client, Text, platform_name>>(kClientPlatformName);
  table.set<Getter<Client, Text, platform_version>>(kClientPlatformVersion);
  table.set<Getter<Client, int, constant<Client, 0>>>(kClientProcessIndex);
  for (Slot slot : {kClientDevices, kClientAddressableDevices})
    table.set<Getter<Client, List<Device*>, devices_of>>(slot);
  for (Slot slot : {kClientLookupDevice, kClientLookupAddressableDevice})
    table.set<LookupDevice>(slot);
  table.set<Getter<Client, List<Memory*>, memories_of>>(kClientAddressableMemories);

  for (Slot slot : {kDeviceDescriptionId, kDeviceLocalHardwareId})
    table.set<Getter<Device, int, id_of>>(slot);
  table.set<Getter<Device, int, constant<Device, 0>>>(kDeviceDescriptionProcessIndex);
  table.set<NoDescribedAttributes>(kDeviceDescriptionAttributes);
  table.set<Getter<Device, Text, kind_of>>(kDeviceDescriptionKind);
  for (Slot slot : {kDeviceDescriptionDebugString, kDeviceDescriptionToString})
    table.set<Getter<Device, Text, name_of>>(slot);
  table.set<Getter<Device, Device*, itself>>(kDeviceGetDescription);
  table.set<Getter<Device, bool, constant<Device, true>>>(kDeviceIsAddressable);
  table.set<Getter<Device, List<Memory*>, listed_memory>>(kDeviceAddressableMemories);
  table.set<Getter<Device, Memory*, memory_of>>(kDeviceDefaultMemory);
  table.set<MemoryStats>(kDeviceMemoryStats);
  table.set<NoAttributes>(kDeviceGetAttributes);

  table.set<Getter<Memory, int, memory_id>>(kMemoryId);
  table.set<Getter<Memory, int, constant<Memory, 0>>>(kMemoryKindId);
  for (Slot slot : {kMemoryKind, kMemoryDebugString, kMemoryToString})
    table.set<Getter<Memory, Text, memory_kind>>(slot);
  table.set<Getter<Memory, List<Device*>, listed_device>>(kMemoryAddressableByDevices);
  add_buffer_functions(table);
  add_executable_functions(table);
  return table;
}

}  // namespace

Client& client() {
  static Client& only = *new Client{};
  return only;
}

runtime::Stream& Device::open() {
  runtime::require_own_process();
  if (const char* error = stream ? nullptr : client().hooks.open(id)) refuse(error);
  return *stream;
}

ACL_EXPORT const Table* GetPjrtApi() {
  static const Table table = make_table();
  return &table;
}

ACL_EXPORT void acl_pjrt_set_hooks(const Hooks* hooks) { client().hooks = *hooks; }

// Before JAX makes the client.
ACL_EXPORT Device* acl_pjrt_add_device(int id, const char* kind) {
  Device* device = new Device{id, kind, "opencl:" + std::to_string(id), {}, {}, {}, {nullptr}};
  device->memory.device = device->self = device, device->own_memory = &device->memory;
  client().devices.push_back(device), client().memories.push_back(&device->memory);
  return device;
}

// `key` is the one that acl_opencl_add_device was given.
ACL_EXPORT void acl_pjrt_open(Device* device, Index key, Index limit, Index block_limit,
                              int shares_host_memory) {
  if (!device->stream)
    device->stream =
        new runtime::Stream(cl::device_for(key), limit, block_limit, shares_host_memory);
}

// Before the process exits, while the driver still works.
ACL_EXPORT void acl_pjrt_drain() {
  for (Device* device : client().devices) {
    if (device->stream && !cl::owner.is_forked()) device->stream.load()->drain();
  }
}

}  // namespace acl::pjrt
