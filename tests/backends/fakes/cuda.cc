// A CUDA driver that prints what it is asked to do, and the part of XLA that calls a handler.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "xla/ffi/api/c_api.h"

// A device's stream, its context and what is loaded there all have the device's number as handle.
using Handle = std::intptr_t;
static Handle device = -1, current = -1;

static XLA_FFI_Api make_api() {
  XLA_FFI_Api api{};
  api.XLA_FFI_Error_Create = [](XLA_FFI_Error_Create_Args* args) -> XLA_FFI_Error* {
    std::fputs(args->message, stderr);
    std::exit(1);
  };
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
    args->stream = reinterpret_cast<void*>(device);
    return nullptr;
  };
  api.XLA_FFI_DeviceOrdinal_Get = [](XLA_FFI_DeviceOrdinal_Get_Args* args) -> XLA_FFI_Error* {
    args->device_ordinal = device;
    return nullptr;
  };
  return api;
}

static const XLA_FFI_Api api = make_api();

extern "C" {

int cuGetErrorString(int, const char**) { return 0; }
int cuStreamGetCtx(Handle stream, Handle* context) { return *context = stream, 0; }
int cuCtxPushCurrent_v2(Handle context) { return current = context, 0; }
int cuCtxPopCurrent_v2(Handle*) { return current = -1, 0; }

int cuModuleLoadData(Handle* module, const char* image) {
  std::printf("load %s on %td\n", image, *module = current);
  return 0;
}

int cuModuleGetFunction(Handle* function, Handle module, const char*) {
  return *function = module, 0;
}

int cuLaunchKernel(Handle function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                   unsigned, Handle stream, void**, void**) {
  std::printf("launch on %td\n", stream);
  return function != stream || current != stream;
}

// Calls one stage of a handler, with `arguments` empty buffers and one result.
void call(XLA_FFI_Handler* handler, int executes, int on, std::int64_t* plan, std::size_t words,
          int arguments) {
  XLA_FFI_Buffer buffer{XLA_FFI_Buffer_STRUCT_SIZE, nullptr, XLA_FFI_DataType_U8};
  std::vector<void*> buffers(arguments + 1, &buffer);
  std::vector<XLA_FFI_ArgType> types(arguments, XLA_FFI_ArgType_BUFFER);
  XLA_FFI_RetType result_type = XLA_FFI_RetType_BUFFER;
  XLA_FFI_AttrType plan_type = XLA_FFI_AttrType_ARRAY;
  XLA_FFI_ByteSpan name{"plan", 4}, *names = &name;
  XLA_FFI_Array array{XLA_FFI_DataType_S64, words, plan};
  void* attributes = &array;

  XLA_FFI_CallFrame frame{XLA_FFI_CallFrame_STRUCT_SIZE, nullptr, &api};
  frame.stage = executes ? XLA_FFI_ExecutionStage_EXECUTE : XLA_FFI_ExecutionStage_INITIALIZE;
  frame.args = {XLA_FFI_Args_STRUCT_SIZE, nullptr, arguments, types.data(), buffers.data()};
  frame.rets = {XLA_FFI_Rets_STRUCT_SIZE, nullptr, 1, &result_type, buffers.data()};
  frame.attrs = {XLA_FFI_Attrs_STRUCT_SIZE, nullptr, 1, &plan_type, &names, &attributes};
  device = on;
  std::puts(executes ? "execute" : "initialize");
  handler(&frame);
  std::fflush(stdout);
}

int fits_command_buffers(XLA_FFI_Handler* handler) {
  XLA_FFI_Metadata metadata{sizeof(metadata)};
  XLA_FFI_Metadata_Extension extension{{sizeof(extension), XLA_FFI_Extension_Metadata}, &metadata};
  XLA_FFI_CallFrame frame{XLA_FFI_CallFrame_STRUCT_SIZE, &extension.extension_base, &api};
  handler(&frame);
  return metadata.traits & XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE;
}
}
