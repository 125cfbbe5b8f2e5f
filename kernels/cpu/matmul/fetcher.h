// Fetches blocks of matrices into the second-level cache, a few lines at each of many *turns*. A
// burst of fetches would fill the processor's queue of misses and stop the arithmetic.
#pragma once

#include "kernels/cpu/base/kernel.h"

namespace acl {

class Fetcher {
 public:
  static constexpr int kTurnSteps = 16;  // of a register tile, between two turns

  void clear() { blocks_ = 0, lines_ = 0, per_turn_ = 0; }

  // Adds `runs` runs of `length` floats that start `stride` apart. The last added goes first.
  void add(const float* first, Index runs, Index length, Index stride) {
    ACL_ASSERT(blocks_ < kMostBlocks && runs > 0 && length > 0);
    if (length == stride) length *= runs, runs = 1;
    const Index per_run = ceil_div(length * sizeof(float), kLine);
    const auto start = reinterpret_cast<std::uintptr_t>(first);
    waiting_[blocks_++] = {start, start + per_run * kLine, per_run * kLine,
                           stride * Index(sizeof(float)), runs * per_run};
    lines_ += runs * per_run;
  }

  void spread_over(Index turns) { per_turn_ = std::min(ceil_div(lines_, turns), kMostPerTurn); }

  ACL_INLINE void take_turn() {
    if (blocks_ == 0) return;
    Block& block = waiting_[blocks_ - 1];
    std::uintptr_t next = block.next, end = block.run_end;
    _Pragma("GCC unroll 1") for (Index line = per_turn_; line > 0; --line) {
      __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
      next += kLine;
      if (next == end) end += block.stride, next = end - block.run_bytes;
    }
    block.next = next, block.run_end = end;
    blocks_ -= (block.lines -= per_turn_) <= 0;
  }

 private:
  static constexpr Index kLine = 64;         // bytes
  static constexpr Index kMostPerTurn = 64;  // lines
  static constexpr int kMostBlocks = 4;

  // Addresses are integers, because they run past the ends of buffers, which a prefetch may do.
  struct Block {
    std::uintptr_t next, run_end;
    Index run_bytes, stride, lines;
  };

  Block waiting_[kMostBlocks];
  Index blocks_ = 0, lines_ = 0, per_turn_ = 0;
};

}  // namespace acl
