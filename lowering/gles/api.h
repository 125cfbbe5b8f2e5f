// The few EGL and OpenGL ES functions that the back end calls. They are looked up at run time, so
// the build needs no headers or libraries.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>

namespace acl::gles {

using Handle = void*;  // an EGL device, display, configuration or context
using Name = std::uint32_t;
using Enum = std::uint32_t;
using Int = std::int32_t;
using Bytes = std::ptrdiff_t;

namespace egl {
constexpr Int kNone = 0x3038, kSurfaceType = 0x3033, kRenderableType = 0x3040, kEs3Bit = 0x40,
              kMajorVersion = 0x3098, kMinorVersion = 0x30FB;
constexpr Enum kEsApi = 0x30A0, kDevicePlatform = 0x313F, kSurfacelessPlatform = 0x31DD;
}  // namespace egl

constexpr Enum kOutOfMemory = 0x0505, kRenderer = 0x1F01, kVersion = 0x1F02, kStreamCopy = 0x88E2,
               kLinkStatus = 0x8B82, kStorageBuffer = 0x90D2, kMaxStorageBlockSize = 0x90DE,
               kComputeShader = 0x91B9, kMaxGroupCount = 0x91BE, kMapReadBit = 1,
               kBufferUpdateBarrierBit = 0x200;

struct Api {
  Name (*query_devices)(Int capacity, Handle* devices, Int* count);  // may be missing
  Handle (*get_display)(Enum platform, Handle device, const Int* attributes);
  Name (*initialize)(Handle display, Int* major, Int* minor);
  Name (*bind_api)(Enum);
  Name (*choose_config)(Handle display, const Int* attributes, Handle*, Int capacity, Int* count);
  Handle (*create_context)(Handle display, Handle config, Handle shared, const Int* attributes);
  Name (*destroy_context)(Handle display, Handle context);
  Name (*make_current)(Handle display, Handle draw, Handle read, Handle context);
  Name (*release_thread)();

  Enum (*get_error)();
  const char* (*get_string)(Enum);
  void (*get_integer64)(Enum, std::int64_t*);
  void (*get_indexed_integer)(Enum, Name index, Int*);
  Name (*create_program)(Enum stage, Int count, const char* const* sources);
  void (*get_program_integer)(Name program, Enum, Int*);
  void (*get_program_log)(Name program, Int capacity, Int* length, char* log);
  void (*delete_program)(Name program);
  void (*use_program)(Name program);
  void (*create_buffers)(Int count, Name*);
  void (*delete_buffers)(Int count, const Name*);
  void (*bind_buffer)(Enum target, Name binding, Name buffer);
  void (*allocate)(Enum target, Bytes, const void* contents, Enum usage);
  void (*write)(Enum target, Bytes offset, Bytes, const void* contents);
  void* (*map)(Enum target, Bytes offset, Bytes, Enum access);
  std::uint8_t (*unmap)(Enum target);
  void (*dispatch)(Name x, Name y, Name z);
  void (*barrier)(Enum bits);

  bool load() {
    void* library = dlopen("libEGL.so.1", RTLD_NOW);
    void* lookup = library ? dlsym(library, "eglGetProcAddress") : nullptr;
    const auto find = [lookup](auto& function, const char* name) {
      void* address = reinterpret_cast<void* (*)(const char*)>(lookup)(name);
      return (reinterpret_cast<void*&>(function) = address) != nullptr;
    };
    if (!lookup) return false;
    find(query_devices, "eglQueryDevicesEXT");
    return find(get_display, "eglGetPlatformDisplayEXT") && find(initialize, "eglInitialize") &&
           find(bind_api, "eglBindAPI") && find(choose_config, "eglChooseConfig") &&
           find(create_context, "eglCreateContext") && find(destroy_context, "eglDestroyContext") &&
           find(make_current, "eglMakeCurrent") && find(release_thread, "eglReleaseThread") &&
           find(get_error, "glGetError") && find(get_string, "glGetString") &&
           find(get_integer64, "glGetInteger64v") && find(get_indexed_integer, "glGetIntegeri_v") &&
           find(create_program, "glCreateShaderProgramv") &&
           find(get_program_integer, "glGetProgramiv") &&
           find(get_program_log, "glGetProgramInfoLog") &&
           find(delete_program, "glDeleteProgram") && find(use_program, "glUseProgram") &&
           find(create_buffers, "glGenBuffers") && find(delete_buffers, "glDeleteBuffers") &&
           find(bind_buffer, "glBindBufferBase") && find(allocate, "glBufferData") &&
           find(write, "glBufferSubData") && find(map, "glMapBufferRange") &&
           find(unmap, "glUnmapBuffer") && find(dispatch, "glDispatchCompute") &&
           find(barrier, "glMemoryBarrier");
  }
};

}  // namespace acl::gles
