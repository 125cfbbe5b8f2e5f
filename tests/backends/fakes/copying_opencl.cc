// Stands between the handler and an OpenCL driver, and is as strict as a GPU's may be: it copies
// the host memory of a read-only buffer, and refuses to unmap after a map that did not block.
#include <dlfcn.h>

#include <cstddef>
#include <cstdint>

#define NEXT(function) reinterpret_cast<decltype(&function)>(dlsym(RTLD_NEXT, #function))

constexpr std::uint64_t kReadOnly = 4, kUseHostPointer = 8, kCopyHostPointer = 32;
constexpr int kInvalidValue = -30;
static bool is_mapped = false;

extern "C" {

int copies = 0;

void* clCreateBuffer(void* context, std::uint64_t flags, std::size_t bytes, void* host,
                     int* status) {
  if (flags == (kReadOnly | kUseHostPointer)) flags = kReadOnly | kCopyHostPointer, ++copies;
  return NEXT(clCreateBuffer)(context, flags, bytes, host, status);
}

void* clEnqueueMapBuffer(void* queue, void* buffer, unsigned blocks, std::uint64_t flags,
                         std::size_t offset, std::size_t bytes, unsigned waits, void* list,
                         void* event, int* status) {
  is_mapped = blocks;
  return NEXT(clEnqueueMapBuffer)(queue, buffer, blocks, flags, offset, bytes, waits, list, event,
                                  status);
}

int clEnqueueUnmapMemObject(void* queue, void* buffer, void* mapped, unsigned waits, void* list,
                            void* event) {
  if (!is_mapped) return kInvalidValue;
  return NEXT(clEnqueueUnmapMemObject)(queue, buffer, mapped, waits, list, event);
}
}
