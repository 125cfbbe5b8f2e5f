#include "lowering/common/held.h"

#include <cstdlib>
#include <cstring>
#include <mutex>
#include <unordered_map>

#include "lowering/common/pages.h"

namespace acl {
namespace {

struct Shelf {
  std::recursive_mutex lock;
  std::unordered_map<Index, std::weak_ptr<void>> constants;
};

// Never destroyed, because executables can outlive static objects.
Shelf& shelf = *new Shelf;

// Mapped, so that it goes back to the system when it is freed, and on huge pages, because at batch
// 1 a network spends much of its time streaming weights.
Held copy_of(const void* data, std::size_t bytes) {
  if (void* exact; kSanitized && posix_memalign(&exact, 64, bytes) == 0) {
    return Held(std::memcpy(exact, data, bytes), std::free);
  }
  const std::size_t mapped = bytes + kHugePage;
  void* base = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) return nullptr;
  void* aligned = static_cast<char*>(base) + -reinterpret_cast<std::uintptr_t>(base) % kHugePage;
  const auto address = reinterpret_cast<std::uintptr_t>(aligned);
  advise_huge_pages(address, address + bytes);
  std::memcpy(aligned, data, bytes);
  return Held(aligned, [=](void*) { munmap(base, mapped); });
}

}  // namespace

Held find_held(Index digest) {
  const std::lock_guard<std::recursive_mutex> lock(shelf.lock);
  const auto found = shelf.constants.find(digest);
  return found == shelf.constants.end() ? nullptr : found->second.lock();
}

Held* hold(Index digest, const std::function<Held()>& make) {
  const std::lock_guard<std::recursive_mutex> lock(shelf.lock);
  if (Held found = find_held(digest)) return new Held(found);
  Held made = make();
  if (!made) return nullptr;
  const Held listed(made.get(), [made, digest](void*) mutable {
    made.reset();
    const std::lock_guard<std::recursive_mutex> lock(shelf.lock);
    if (shelf.constants[digest].expired()) shelf.constants.erase(digest);
  });
  shelf.constants[digest] = listed;
  return new Held(listed);
}

ACL_EXPORT Held* acl_hold(Index digest, const void* data, Index bytes) {
  return hold(digest, [=] { return copy_of(data, bytes); });
}

ACL_EXPORT void acl_release(Held* reference) { delete reference; }

ACL_EXPORT Index acl_held_count() {
  const std::lock_guard<std::recursive_mutex> lock(shelf.lock);
  return shelf.constants.size();
}

}  // namespace acl
