// Large results are fresh memory, and faulting it in page by page costs more than most kernels.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

namespace acl {

constexpr std::size_t kHugePage = 2 << 20;

// For the huge pages that lie wholly in [begin, end). It is only advice, and may fail.
inline void advise_huge_pages([[maybe_unused]] std::uintptr_t begin,
                              [[maybe_unused]] std::uintptr_t end) {
#if defined(MADV_HUGEPAGE)
  begin = (begin + kHugePage - 1) / kHugePage * kHugePage, end = end / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// Includes the pages that a result shares with its neighbours, because most results are pieces of
// one large allocation of XLA's.
inline void ask_for_huge_pages(void* result, std::size_t bytes) {
  const auto address = reinterpret_cast<std::uintptr_t>(result);
  if (bytes < kHugePage / 2) return;
  advise_huge_pages(address / kHugePage * kHugePage, address + bytes + kHugePage - 1);
}

}  // namespace acl
