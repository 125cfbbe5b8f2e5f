// Large results are fresh memory, and faulting it in page by page costs more than most kernels.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

namespace acl {

constexpr std::size_t kHugePage = 2 << 20;

inline void ask_for_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes,
                               [[maybe_unused]] std::size_t worthwhile = 2 * kHugePage) {
#if defined(MADV_HUGEPAGE)
  if (bytes < worthwhile) return;
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const std::uintptr_t end = (address + bytes) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // only advice: may fail
#endif
}

}  // namespace acl
