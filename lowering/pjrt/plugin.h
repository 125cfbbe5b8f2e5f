// OpenCL as a JAX device, through PJRT's C interface. The plugin owns no logic: Python compiles,
// and lowering/runtime runs.
//
// jaxlib ships no header for that interface. So each function here declares the leading fields of
// its own argument struct, in PJRT's order, and takes the place in the table that `Slot` gives it.
#pragma once

#include <atomic>
#include <deque>
#include <string>
#include <string_view>

#include "lowering/runtime/executable.h"

namespace acl::pjrt {

using std::size_t;

// Every argument struct starts with these.
struct Call {
  size_t struct_size;
  void* extensions;
};

struct Text {
  const char* data;
  size_t size;

  void operator=(std::string_view text) { data = text.data(), size = text.size(); }
};

template <class T>
struct List {
  const T* data;
  size_t size;

  void operator=(const std::vector<T>& items) { data = items.data(), size = items.size(); }
};

// jaxlib calls through `functions` unless it is null, here and in a Memory.
struct Error {
  const void* functions;
  int code;
  std::string message;
};

// Null, or the error that `work` threw.
template <class Work>
Error* attempt(const Work& work) {
  const ffi::Error error = reporting(work);
  return error.success() ? nullptr : new Error{nullptr, int(*error.errc()), error.message()};
}

struct Device;

struct Memory {
  const void* functions;
  Device* device;
};

// It is its own description too.
struct Device {
  int id;
  std::string kind, name;
  Memory memory;
  Device* self;  // these two are lists of one
  Memory* own_memory;
  std::atomic<runtime::Stream*> stream;

  // Has Python open the device, if that is still to do.
  runtime::Stream& open();
};

// What Python does for the plugin. Each returns null, or the text of an error.
struct Hooks {
  const char* (*open)(int device);
  // It answers by passing `request` to acl_pjrt_finish.
  const char* (*compile)(void* request, const char* code, size_t, const char* options, size_t);
  runtime::HostStep run_on_host;
};

struct Client {
  Hooks hooks;
  std::vector<Device*> devices;
  std::vector<Memory*> memories;
};

// The only one. It is never destroyed.
Client& client();

struct Event {
  runtime::Stream* stream;  // null if it is ready
  runtime::Fence fence;
  // If set, it is ready when this has been called instead; see `lend`.
  std::shared_ptr<struct Loan> loan;
};

struct Buffer {
  Device* device;
  int type;
  std::vector<Index> shape;
  Index bytes;
  runtime::Fence ready;
  std::mutex lock;  // guards the rest
  runtime::Storage storage;
  bool is_deleted = false;

  Buffer(Device* device, int type, std::vector<Index> shape, runtime::Storage, runtime::Fence);

  // With `donates`, the buffer is deleted. Throws a Failure if it is already.
  runtime::Storage get(bool donates = false);
};

enum Slot {
  kErrorDestroy = 0,
  kErrorMessage,
  kErrorGetCode,
  kPluginInitialize,
  kPluginAttributes,
  kEventDestroy,
  kEventIsReady,
  kEventError,
  kEventAwait,
  kEventOnReady,
  kClientCreate,
  kClientDestroy,
  kClientPlatformName,
  kClientProcessIndex,
  kClientPlatformVersion,
  kClientDevices,
  kClientAddressableDevices,
  kClientLookupDevice,
  kClientLookupAddressableDevice,
  kClientAddressableMemories,
  kClientCompile,
  kClientBufferFromHostBuffer = 22,
  kDeviceDescriptionId,
  kDeviceDescriptionProcessIndex,
  kDeviceDescriptionAttributes,
  kDeviceDescriptionKind,
  kDeviceDescriptionDebugString,
  kDeviceDescriptionToString,
  kDeviceGetDescription,
  kDeviceIsAddressable,
  kDeviceLocalHardwareId,
  kDeviceAddressableMemories,
  kDeviceDefaultMemory,
  kDeviceMemoryStats,
  kMemoryId,
  kMemoryKind,
  kMemoryDebugString,
  kMemoryToString,
  kMemoryAddressableByDevices,
  kExecutableDestroy,
  kExecutableName,
  kExecutableNumReplicas,
  kExecutableNumPartitions,
  kExecutableNumOutputs,
  kLoadedExecutableDestroy = 50,
  kLoadedExecutableGetExecutable,
  kLoadedExecutableAddressableDevices,
  kLoadedExecutableExecute = 55,
  kBufferDestroy = 58,
  kBufferElementType,
  kBufferDimensions,
  kBufferUnpaddedDimensions,
  kBufferDynamicDimensionIndices,
  kBufferOnDeviceSizeInBytes = 64,
  kBufferDevice,
  kBufferMemory,
  kBufferDelete,
  kBufferIsDeleted,
  kBufferCopyToDevice,
  kBufferToHostBuffer,
  kBufferIsOnCpu,
  kBufferReadyEvent,
  kBufferUnsafePointer,
  kExecutableOutputElementTypes = 90,
  kExecutableOutputDimensions,
  kBufferCopyToMemory,
  kMemoryKindId = 97,
  kLoadedExecutableGetDeviceAssignment = 117,
  kDeviceGetAttributes = 128,
  kLoadedExecutableAddressableDeviceLogicalIds = 130,
  kErrorForEachPayload = 132,
  kSlots = 138
};

struct Table : Call {
  Call version;
  int major, minor;
  void* functions[kSlots];

  // `Handler` is a `Call` with the function's fields, and a method `run` that may throw a Failure.
  template <class Handler>
  void set(Slot slot) {
    Error* (*const function)(Handler*) = [](Handler* call) {
      return attempt([=] { call->run(); });
    };
    functions[slot] = reinterpret_cast<void*>(function);
  }
};

// A function of an object that gives one field, which is kGet(object).
template <class Object, class Field, auto kGet>
struct Getter : Call {
  Object* object;
  Field field;

  void run() { field = kGet(*object); }
};

template <class Object>
struct Destroy : Call {
  Object* object;

  void run() { delete object; }
};

template <class Object, auto kValue>
auto constant(Object&) {
  return kValue;
}

void add_buffer_functions(Table& table);
void add_executable_functions(Table& table);

}  // namespace acl::pjrt
