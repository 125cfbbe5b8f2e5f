#include "lowering/cpu/scheduler.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <thread>

#include "lowering/cpu/features.h"

namespace acl {
namespace {

constexpr int kMaxThreads = 128;
constexpr int kTeams = 16;  // kernels that can be spread at once; any more run on their caller

// A sleeping thread takes longer to wake than a small layer takes to run, so helpers wait this
// long for the next kernel before they go back to the pool. They wait longer while a job that
// has used them goes on, since its narrow kernels leave most of a large team idle.
constexpr std::chrono::microseconds kLinger(60), kLingerInJob(1000);

class ThreadScratch {
 public:
  ~ThreadScratch() { std::free(memory_); }

  void* at_least(Index bytes) {
    if (bytes > size_ || !memory_ || kSanitized) {
      std::free(memory_);
      size_ = kSanitized ? bytes : (bytes / 4096 + 1) * 4096;
      if (posix_memalign(&memory_, 4096, size_) != 0) memory_ = nullptr;
    }
    return memory_;
  }

 private:
  void* memory_ = nullptr;
  Index size_ = 0;
};

thread_local ThreadScratch thread_scratch, inner_scratch;

struct Work {
  Context::Task task;
  const void* closure;
  Index scratch_bytes;
  int threads;
};

// The threads that work on one kernel. Teams are static, so a late helper finds no work, and never
// freed memory.
class Team {
 public:
  bool try_take() { return !taken_.exchange(true, std::memory_order_acquire); }

  std::atomic<int> jobs;  // that have used it, and have not ended

  void run(const Work& work, Index items, void* scratch, const Scheduler::Submit& submit) {
    work_ = work;
    for (int i = 0; i < work.threads; ++i) {
      seats_[i].next.store(items * i / work.threads, std::memory_order_relaxed);
      seats_[i].end = items * (i + 1) / work.threads;
    }
    round_.fetch_add(1);
    for (int i = 1; i < work.threads; ++i) {
      if (!seats_[i].occupied.exchange(true)) submit([this, i] { help(i); });
    }
    take_items(0, scratch);
    round_.fetch_add(1);
    for (int spins = 0; working_.load() != 0; ++spins) {
      spins < 4096 ? spin_pause() : std::this_thread::yield();
    }
    taken_.store(false, std::memory_order_release);
  }

 private:
  struct alignas(128) Seat {
    std::atomic<Index> next;
    Index end;
    std::atomic<bool> occupied;  // a helper is queued or running
  };

  void take_items(int seat, void* scratch) {
    for (int i = 0; i < work_.threads; ++i) {
      Seat& owner = seats_[(seat + i) % work_.threads];
      while (owner.next.load(std::memory_order_relaxed) < owner.end) {
        const Index item = owner.next.fetch_add(1, std::memory_order_relaxed);
        if (item < owner.end) work_.task(work_.closure, item, scratch);
      }
    }
  }

  void help(int seat) {
    using Clock = std::chrono::steady_clock;
    const FlushDenormals flush;
    std::uint64_t served = 0;
    const auto patience = [this] { return jobs.load() ? kLingerInJob : kLinger; };
    for (auto idle = Clock::now(); Clock::now() < idle + patience(); spin_pause()) {
      const std::uint64_t round = round_.load();
      if (round % 2 == 0 || round == served) continue;
      served = round;
      working_.fetch_add(1);
      // Once counted, the work cannot end; but it may have ended just before.
      const bool needed = round_.load() == round && seat < work_.threads;
      if (void* scratch = needed ? thread_scratch.at_least(work_.scratch_bytes) : nullptr) {
        take_items(seat, scratch);
      }
      working_.fetch_sub(1);
      for (int spins = 0; needed && round_.load() == round && spins < 1 << 14; ++spins)
        spin_pause();
      if (needed) idle = Clock::now();
    }
    seats_[seat].occupied.store(false);
  }

  std::atomic<bool> taken_;
  Work work_;
  alignas(128) std::atomic<std::uint64_t> round_;  // odd while work is on offer
  alignas(128) std::atomic<int> working_;
  Seat seats_[kMaxThreads];
};

Team teams[kTeams];

}  // namespace

Scheduler::Scheduler(void* const* buffers, int threads, Submit submit)
    : Context{buffers, std::clamp(threads, 1, kMaxThreads), spread_items},
      submit_(std::move(submit)) {}

Scheduler::Scheduler() : Scheduler(nullptr, 1, nullptr) { is_inside_item_ = true; }

Scheduler::~Scheduler() {
  for (int i = 0; teams_ >> i; ++i) teams[i].jobs -= teams_ >> i & 1;
}

Scheduler Scheduler::inside_item() { return {}; }

void Scheduler::spread_items(Context& context, Index items, Index scratch_bytes, Task task,
                             const void* closure) {
  Scheduler& self = static_cast<Scheduler&>(context);
  void* scratch = (self.is_inside_item_ ? inner_scratch : thread_scratch).at_least(scratch_bytes);
  self.out_of_memory_ |= !scratch;
  if (self.out_of_memory_) return;
  const FlushDenormals flush;
  const int threads = std::min<Index>(self.threads, items);
  for (int i = 0; threads > 1 && i < kTeams; ++i) {
    if (teams[i].try_take()) {
      if (!(self.teams_ >> i & 1)) ++teams[i].jobs, self.teams_ |= 1u << i;
      return teams[i].run({task, closure, scratch_bytes, threads}, items, scratch, self.submit_);
    }
  }
  for (Index item = 0; item < items; ++item) task(closure, item, scratch);
}

}  // namespace acl
