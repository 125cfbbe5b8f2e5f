#include "lowering/runtime/pool.h"

#include <algorithm>
#include <string>

namespace acl::runtime {
namespace {

constexpr Index kSmallest = 512, kAlwaysHeld = 64 << 20;

// One of eight sizes in each octave, so that similar arrays share blocks.
Index size_class(Index bytes) {
  Index step = kSmallest;
  while (step * 16 <= bytes) step *= 2;
  return (bytes + step - 1) / step * step;
}

[[noreturn]] void run_out(Index bytes, const std::string& limit) {
  throw Failure{ffi::ErrorCode::kResourceExhausted,
                "the OpenCL device is out of memory: it needs " + std::to_string(bytes) +
                    " bytes for one more array, and " + limit};
}

}  // namespace

Storage Pool::take(Index bytes) {
  if (bytes == 0) return nullptr;
  if (bytes > block_limit_) run_out(bytes, "allows " + std::to_string(block_limit_) + " for each");
  const Index size = std::min(size_class(bytes), block_limit_);
  const std::lock_guard<std::mutex> guard(lock_);
  cl::Memory memory;
  if (const auto found = spare_.find(size); found != spare_.end() && !found->second.empty()) {
    memory = std::move(found->second.back());
    found->second.pop_back();
  } else {
    // A driver may accept more than it has, and fail only when a kernel runs.
    if (usage_.in_use + size > limit)
      run_out(bytes,
              std::to_string(usage_.in_use) + " of " + std::to_string(limit) + " are in use");
    const Index peak = std::max(usage_.peak, usage_.in_use + size);
    if (usage_.held + size > std::min(limit, 2 * peak + kAlwaysHeld)) release_spare();
    memory = device_.allocate(cl::kReadWrite, size);
    usage_.held += size;
  }
  usage_.in_use += size, ++usage_.allocations;
  usage_.peak = std::max(usage_.peak, usage_.in_use),
  usage_.largest = std::max(usage_.largest, size);
  return Storage(new Block{std::move(memory), false}, [this, size](Block* block) {
    const std::unique_ptr<Block> owned(block);
    if (cl::owner.is_forked()) return;  // another thread may have had the lock
    const std::lock_guard<std::mutex> guard(lock_);
    spare_[size].push_back(std::move(block->memory));
    usage_.in_use -= size;
  });
}

Storage Pool::borrow(void* host, Index bytes, std::function<void()> give_back) {
  cl::Memory memory = device_.allocate(cl::kReadOnly | cl::kUseHostPointer, bytes, host);
  return Storage(new Block{std::move(memory), true}, [give_back](Block* block) {
    delete block;
    if (!cl::owner.is_forked()) give_back();
  });
}

Pool::Usage Pool::usage() {
  const std::lock_guard<std::mutex> guard(lock_);
  return usage_;
}

void Pool::release_spare() {
  spare_.clear();
  usage_.held = usage_.in_use;
}

}  // namespace acl::runtime
