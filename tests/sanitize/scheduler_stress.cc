// More callers than there are teams share pools of several sizes, one of which is always busy.
// Items use plain memory, so ThreadSanitizer reports any ordering that the scheduler fails to give.
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

#include "kernels/cpu/base/kernel.h"
#include "lowering/cpu/scheduler.h"

namespace {

using acl::Index;

// With no threads, it runs its tasks only when it is destroyed, long after their jobs.
class Pool {
 public:
  explicit Pool(int threads) {
    for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { serve(); });
  }

  ~Pool() {
    submit(nullptr);
    serve();
    for (std::thread& thread : threads_) thread.join();
  }

  // An empty task stays in the queue and stops every thread.
  void submit(std::function<void()> task) {
    const std::lock_guard<std::mutex> guard(lock_);
    tasks_.push_back(std::move(task));
    has_task_.notify_all();
  }

 private:
  void serve() {
    for (;;) {
      std::unique_lock<std::mutex> guard(lock_);
      has_task_.wait(guard, [this] { return !tasks_.empty(); });
      const std::function<void()> task = tasks_.front();
      if (!task) return;
      tasks_.pop_front();
      guard.unlock();
      task();
    }
  }

  std::mutex lock_;
  std::condition_variable has_task_;
  std::deque<std::function<void()>> tasks_;
  std::vector<std::thread> threads_;
};

// Returns how many items ran on other threads.
Index call_kernels(Pool& pool, int seed, int kernels) {
  std::minstd_rand random(seed + 1);
  const std::thread::id caller = std::this_thread::get_id();
  Index helped = 0;
  for (int i = 0; i < kernels; ++i) {
    const Index items = random() % 40, scratch_bytes = 1 + random() % 20000;
    std::vector<int> visits(items), was_helped(items);
    acl::Scheduler scheduler(nullptr, 1 + random() % 9, [&](auto task) { pool.submit(task); });
    for (int step = 0; step < 2; ++step) {
      acl::parallel_for(scheduler, items, scratch_bytes, [&](Index item, void* scratch) {
        static_cast<char*>(scratch)[scratch_bytes - 1] = 1;
        if (item % 16 == 0) std::this_thread::yield();  // lets helpers in, even on one core
        ++visits[step ? items - 1 - item : item];
        was_helped[item] |= std::this_thread::get_id() != caller;
      });
    }
    if (std::count(visits.begin(), visits.end(), 2) != items) {
      std::puts("an item did not run exactly once");
      std::abort();
    }
    helped += std::count(was_helped.begin(), was_helped.end(), 1);
  }
  return helped;
}

}  // namespace

int main(int count, char** arguments) {
  const int kernels = count > 1 ? std::atoi(arguments[1]) : 1000;
  Index total = 0;
  for (const int callers : {1, 3, 20}) {
    for (const int threads : {0, 1, 8}) {
      Pool pool(threads);
      std::vector<Index> helped(callers);
      std::vector<std::thread> running;
      for (int i = 0; i < callers; ++i) {
        running.emplace_back([&, i] { helped[i] = call_kernels(pool, i, kernels / callers); });
      }
      for (int i = 0; i < callers; ++i) running[i].join(), total += helped[i];
    }
  }
  std::printf("scheduler: %d kernels, and helpers ran %lld items\n", 9 * kernels, (long long)total);
  return total == 0;
}
