// The few OpenCL functions that native code calls. They are looked up in the loader that pyopencl
// already uses, so the build needs no OpenCL headers or libraries.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>

namespace acl::cl {

using Handle = void*;
using Status = std::int32_t;
using Flags = std::uint64_t;
using Count = std::uint32_t;
using std::size_t;

constexpr Flags kReadWrite = 1, kReadOnly = 4, kUseHostPointer = 8, kAllocateHostPointer = 16;
constexpr Flags kCopyHostPointer = 32;
constexpr Flags kMapRead = 1, kMapWrite = 2;
constexpr Count kEventStatus = 0x11D3;

// CL_MEM_OBJECT_ALLOCATION_FAILURE, CL_OUT_OF_RESOURCES, CL_OUT_OF_HOST_MEMORY,
// CL_INVALID_BUFFER_SIZE
inline bool is_out_of_memory(Status status) {
  return (status <= -4 && status >= -6) || status == -61;
}

struct Api {
  Handle (*create_buffer)(Handle context, Flags, size_t bytes, void* host, Status*);
  Status (*release_buffer)(Handle buffer);
  Status (*set_argument)(Handle kernel, Count index, size_t bytes, const void* value);
  Status (*launch)(Handle queue, Handle kernel, Count dimensions, const size_t* offset,
                   const size_t* items, const size_t* group, Count, const Handle*, Handle*);
  Status (*write)(Handle queue, Handle buffer, Count blocking, size_t offset, size_t bytes,
                  const void* host, Count, const Handle*, Handle*);
  Status (*read)(Handle queue, Handle buffer, Count blocking, size_t offset, size_t bytes,
                 void* host, Count, const Handle*, Handle*);
  void* (*map)(Handle queue, Handle buffer, Count blocking, Flags, size_t offset, size_t bytes,
               Count, const Handle*, Handle*, Status*);
  Status (*unmap)(Handle queue, Handle buffer, void* mapped, Count, const Handle*, Handle*);
  Status (*copy)(Handle queue, Handle from, Handle to, size_t from_offset, size_t to_offset,
                 size_t bytes, Count, const Handle*, Handle*);
  Status (*mark)(Handle queue, Count, const Handle*, Handle* event);
  Status (*wait)(Count events, const Handle*);
  Status (*describe_event)(Handle event, Count what, size_t bytes, void* answer, size_t*);
  Status (*release_event)(Handle event);
  Status (*flush)(Handle queue);
  Status (*finish)(Handle queue);

  bool load(const char* path) {
    void* library = dlopen(path, RTLD_NOW);
    const auto find = [library](auto& function, const char* name) {
      return (reinterpret_cast<void*&>(function) = dlsym(library, name)) != nullptr;
    };
    return library && find(create_buffer, "clCreateBuffer") &&
           find(release_buffer, "clReleaseMemObject") && find(set_argument, "clSetKernelArg") &&
           find(launch, "clEnqueueNDRangeKernel") && find(write, "clEnqueueWriteBuffer") &&
           find(read, "clEnqueueReadBuffer") && find(map, "clEnqueueMapBuffer") &&
           find(unmap, "clEnqueueUnmapMemObject") && find(flush, "clFlush") &&
           find(copy, "clEnqueueCopyBuffer") && find(mark, "clEnqueueMarkerWithWaitList") &&
           find(wait, "clWaitForEvents") && find(describe_event, "clGetEventInfo") &&
           find(release_event, "clReleaseEvent") && find(finish, "clFinish");
  }
};

}  // namespace acl::cl
