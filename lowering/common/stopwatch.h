// Notes when the parts of a job ran, for `acl.profile`. A job with the tag zero notes nothing.
#pragma once

#include <chrono>
#include <mutex>
#include <vector>

#include "kernels/cpu/base/abi.h"

namespace acl {

// Parts from zero on are a job's launches. backends/abi/stopwatch.py reads these.
enum Transfer : Index { kUploads = -1, kDownloads = -2 };

struct Lap {
  Index tag, part, start, end;  // in nanoseconds
};

class Stopwatch {
 public:
  explicit Stopwatch(Index tag) : tag_(tag), start_(tag ? now() : 0) {}

  bool is_running() const { return tag_ != 0; }

  // The part that has just ended began when the one before it did.
  void lap(Index part) {
    if (!is_running()) return;
    const Index end = now();
    const std::lock_guard<std::mutex> lock(mutex_);
    laps_.push_back({tag_, part, start_, end});
    start_ = end;
  }

  // Moves up to `most` of the noted laps to `target`, and returns how many.
  static Index take(Lap* target, Index most) {
    const std::lock_guard<std::mutex> lock(mutex_);
    Index count = 0;
    for (; count < most && !laps_.empty(); laps_.pop_back()) target[count++] = laps_.back();
    return count;
  }

  static Index now() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }

 private:
  static inline std::mutex mutex_;
  static inline std::vector<Lap> laps_;

  Index tag_, start_;
};

}  // namespace acl
