// Products of numbers narrower than their sums, on whichever *matrix unit* the processor has.
//
// A *step* of the depth is one 32-bit word: two bfloat16s or four bytes. The left factor has a row
// of steps for each row of the result. The right is a panel, with a row for each step.
#pragma once

#include "kernels/cpu/base/kernel.h"
#include "kernels/cpu/simd/integer.h"

namespace acl {

using Word = std::uint32_t;
constexpr Index kWordBytes = 4;

// backends/cpu/matrix_units.py chooses. Vector dot products of bytes are in quantized/gemm.h.
enum MatrixUnit : Index { kVectorDots, kAmx, kModelOfAmx, kArmMatrices };

// Bytes of the panel are signed. Those of the left factor are signed only on Arm.
enum StepKind { kBfloat16Steps, kByteSteps };

constexpr int kSumVectors = 4, kSumColumns = kSumVectors * kLanes;  // the widest panel
constexpr Index kSumStride = kSumVectors * kVectorBytes;
constexpr int kTileSide = kLanes;
constexpr int kRegisterRows = 6, kMostGroupRows = std::max(2 * kTileSide, kRegisterRows);

constexpr bool has_tiles(MatrixUnit unit) { return unit == kAmx || unit == kModelOfAmx; }

// A unit takes whole multiples of this many steps, and reads whole multiples of as many rows.
constexpr Index granule(MatrixUnit unit) {
  return has_tiles(unit) ? kTileSide : unit == kArmMatrices ? 2 : 1;
}

// Either factor. Strides count words. A number may have a second *part*; see bfloat16.h.
struct Factor {
  Word* words;
  Index stride, vector_stride, part_stride;

  // Its rows are an odd number of cache lines, and have a vector to spare.
  static Index left_stride(Index steps) { return round_up(steps + kLanes, 16) | 16; }
  static Index left_size(Index rows, Index steps) {
    return round_up(rows, kLanes) * left_stride(steps);
  }

  static Factor left(Word* words, Index rows, Index steps) {
    return {words, left_stride(steps), kLanes, left_size(rows, steps)};
  }

  // Tiles load fastest from adjacent rows, so for them each vector has all of its steps together.
  static Factor panel(MatrixUnit unit, Word* words, Index width, Index steps, Index parts = 1) {
    if (has_tiles(unit)) return {words, kLanes, parts * steps * kLanes, steps * kLanes};
    return {words, width, kLanes, steps * width};
  }

  // `column` is a multiple of kLanes.
  Word* vector_at(Index row, Index column) const {
    return words + row * stride + std::size_t(column) / kLanes * vector_stride;
  }

  // A panel's `column` is zero.
  Factor at(Index row, Index column) const {
    return {words + row * stride + column, stride, vector_stride, part_stride};
  }
};

// Steps that follow one another both in a row of the left factor and in the panel.
struct Run {
  Index in_row, in_panel, steps;
};

// Other work, of which the tile unit's caller does a little in each *turn*: four tile products.
struct Chore {
  void (*do_some)(Chore&);
};

// Memory that is needed next. Each step of a product fetches `step` more bytes of it.
struct Upcoming {
  std::uintptr_t next;
  Index step;
  Chore* chore = nullptr;
};

// Sums have room for whole granules of rows. Strides count bytes.
struct StepProduct {
  const void* left;
  Index left_stride;
  Factor panel;
  Index rows, vectors;  // the rows are one group
  const Run* runs;
  Index run_count;
  const void* start = nullptr;  // what the sums start from; by default, zeros
  Index start_stride = 0;
  void* sums = nullptr;
  Index sums_stride = 0;

  Index steps() const {
    Index total = 0;
    for (Index i = 0; i < run_count; ++i) total += runs[i].steps;
    return total;
  }

  // How often the tile unit goes through the steps.
  Index passes() const { return rows > kTileSide && vectors > 2 ? 2 : 1; }
  Index turns() const { return steps() / kTileSide * passes(); }
};

void multiply_steps(MatrixUnit unit, StepKind kind, const StepProduct& product, Upcoming& upcoming);

constexpr Index group_rows(MatrixUnit unit) {
  return has_tiles(unit) ? 2 * kTileSide : kRegisterRows;
}

// Calls body(rows) for each *group*: as many rows as the unit multiplies at once.
template <class Body>
ACL_INLINE void for_each_group(MatrixUnit unit, Range rows, const Body& body) {
  const Index most = group_rows(unit), groups = ceil_div(rows.size(), most);
  for (Index i = 0; i < groups; ++i) {
    const Range own = unit == kVectorDots ? piece_of(rows.size(), groups, i)
                                          : Range{i * most, std::min(rows.size(), (i + 1) * most)};
    body(Range{rows.begin + own.begin, rows.begin + own.end});
  }
}

// Fetches as much as a panel of this width, from `next` on, while `rows` rows pass over that.
// With no `next`, it keeps fetching a line that is in cache.
inline Upcoming fetch_meanwhile(MatrixUnit unit, const void* next, Index vectors, Index rows) {
  static const Byte kIdle = 0;
  if (!next) return {reinterpret_cast<std::uintptr_t>(&kIdle), 0};
  const Index share = ceil_div(vectors * kVectorBytes, ceil_div(rows, group_rows(unit)));
  return {reinterpret_cast<std::uintptr_t>(next),
          std::min<Index>(has_tiles(unit) ? 128 : 64, share)};
}

// Sets this thread's tile registers up while in scope. XLA's kernels run on the same threads, and
// get their own set-up back.
class UnitScope {
 public:
  explicit UnitScope(MatrixUnit unit);
  UnitScope(const UnitScope&) = delete;
  ~UnitScope();

 private:
  alignas(64) Byte saved_[64];
  bool is_set_up_;
};

}  // namespace acl
