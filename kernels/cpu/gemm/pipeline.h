// Multiplies one group of rows after another, and finishes their sums. The tile unit works beside
// the vector units, so there a slow activation is applied bit by bit during the next group's
// product. Plain stores gain nothing by that, since tile loads wait for them.
//
// A Finisher is set up for one block of columns, and has:
//   operator()(sums, pixels, count)   finishes so many rows, and may overwrite their sums
//   is_slow()                         whether its arithmetic, and not its stores, takes the time
//   prefetch(pixels, count)           starts to fetch what that will touch
#pragma once

#include "kernels/cpu/base/lookahead.h"
#include "kernels/cpu/gemm/steps.h"

namespace acl {

// Where the results of some rows go, and where their residuals are, if there are any.
struct Pixels {
  Byte** targets;
  const Byte** addends;

  Pixels operator+(Index skipped) const { return {targets + skipped, addends + skipped}; }

  // Those bytes of each row's result, and of its residual, into the second-level cache.
  ACL_INLINE void prefetch(Index count, Range result, Range residual) const {
    const auto fetch = [](const Byte* row, Range bytes) ACL_LAMBDA {
      for (Index at = bytes.begin; at < bytes.end; at += 64) __builtin_prefetch(row + at, 0, 2);
    };
    for (Index i = 0; i < count; ++i) {
      fetch(targets[i], result);
      if (!residual.empty() && addends[i] != targets[i]) fetch(addends[i], residual);
    }
  }
};

template <class Finisher>
class Pipeline : Chore {
 public:
  Pipeline(MatrixUnit unit, StepKind kind) : Chore{advance}, unit_(unit), kind_(kind) {}
  Pipeline(const Pipeline&) = delete;

  // Fetches this too, evenly over so many turns of the tile unit.
  void fetch_during(FetchRange range, Index turns) {
    constexpr Index kMostLines = 12;  // more would only wait for each other
    input_ = range;
    input_lines_ = std::min(kMostLines, ceil_div(range.end - range.next, 64 * turns + 1));
  }

  // Where the next product's sums go.
  Ints* sums() { return sums_[next_]; }

  // The finisher and the pixels' tables must last until the next `run` or `drain` has returned.
  void run(StepProduct product, const Finisher& finisher, Pixels pixels, Upcoming& upcoming) {
    product.sums = sums(), product.sums_stride = kSumStride;
    const Rows rows = {&finisher, sums(), pixels, product.rows};
    if (!has_tiles(unit_)) {
      finisher.prefetch(pixels, product.rows);
      multiply_steps(unit_, kind_, product, upcoming);
      return finisher(sums(), pixels, product.rows);
    }
    unfetched_ = rows, upcoming.chore = this;
    rate_ = ceil_div(unsigned(kMostGroupRows), unsigned(std::max<Index>(1, product.turns())));
    multiply_steps(unit_, kind_, product, upcoming);
    drain();
    if (!finisher.is_slow()) return finisher(sums(), pixels, product.rows);
    unfinished_ = rows, next_ ^= 1;
  }

  void drain() { finish(kMostGroupRows); }

 private:
  struct Rows {
    const Finisher* finisher;
    Ints* sums;
    Pixels pixels;
    Index count;

    Rows take(Index most) {
      const Rows first = {finisher, sums, pixels, std::min(count, most)};
      sums += first.count * kSumVectors, pixels = pixels + first.count, count -= first.count;
      return first;
    }
  };

  ACL_INLINE void finish(Index most) {
    if (unfinished_.count == 0) return;
    const Rows rows = unfinished_.take(most);
    (*rows.finisher)(rows.sums, rows.pixels, rows.count);
  }

  static void advance(Chore& chore) {
    Pipeline& self = static_cast<Pipeline&>(chore);
    self.finish(self.rate_);
    const Rows rows = self.unfetched_.take(self.rate_);
    rows.finisher->prefetch(rows.pixels, rows.count);
    self.input_.fetch(self.input_lines_);
  }

  alignas(64) Ints sums_[2][kMostGroupRows * kSumVectors];
  MatrixUnit unit_;
  StepKind kind_;
  int next_ = 0;
  Rows unfinished_ = {}, unfetched_ = {};
  FetchRange input_ = {};
  Index rate_ = 0, input_lines_ = 0;  // in each turn
};

}  // namespace acl
