// Products of numbers narrower than their sums, on whichever *matrix unit* the processor has.
//
// A *step* of the depth is one 32-bit word: two bfloat16s or four bytes. The left factor has a row
// of steps for each row of the result. The right is a panel, with a row for each step.
#pragma once

#include "kernels/cpu/base/kernel.h"
#include "kernels/cpu/simd/integer.h"

namespace acl {

using Word = std::uint32_t;

// backends/cpu/matrix_units.py chooses. Vector dot products of bytes are in quantized/gemm.h.
enum MatrixUnit : Index { kVectorDots, kAmx, kModelOfAmx, kArmMatrices };

// Bytes of the panel are signed. Those of the left factor are signed only on Arm.
enum StepKind { kBfloat16Steps, kByteSteps };

constexpr int kSumVectors = 4, kSumColumns = kSumVectors * kLanes;  // the widest panel
constexpr int kTileSide = kLanes;
constexpr int kRegisterRows = 6, kMostGroupRows = std::max(2 * kTileSide, kRegisterRows);

constexpr bool has_tiles(MatrixUnit unit) { return unit == kAmx || unit == kModelOfAmx; }

// A unit takes whole multiples of this many steps, and reads whole multiples of as many rows.
constexpr Index granule(MatrixUnit unit) {
  return has_tiles(unit) ? kTileSide : unit == kArmMatrices ? 2 : 1;
}

// Memory that is needed next. Each step of a product fetches `step` more bytes of it.
struct Upcoming {
  std::uintptr_t next;
  Index step;
};

struct StepProduct {
  const void* left;
  Index left_stride;  // in bytes
  const Word* panel;
  Index rows, vectors, steps;  // the rows are one group
  void* sums;                  // kSumVectors for each row, with room for whole granules of rows
  bool adds_to_sums;
};

void multiply_steps(MatrixUnit unit, StepKind kind, const StepProduct& product, Upcoming& upcoming);

// Calls body(rows) for each *group*: as many rows as the unit multiplies at once.
template <class Body>
ACL_INLINE void for_each_group(MatrixUnit unit, Index rows, const Body& body) {
  const Index most = has_tiles(unit) ? 2 * kTileSide : kRegisterRows;
  const Index groups = ceil_div(rows, most);
  for (Index i = 0; i < groups; ++i) {
    body(unit == kVectorDots ? piece_of(rows, groups, i)
                             : Range{i * most, std::min(rows, (i + 1) * most)});
  }
}

// Fetches as much as a panel of this width, from `next` on, while `rows` rows pass over that.
inline Upcoming fetch_meanwhile(MatrixUnit unit, const void* next, Index vectors, Index rows) {
  const Index groups = ceil_div(rows, has_tiles(unit) ? 2 * kTileSide : kRegisterRows);
  return {reinterpret_cast<std::uintptr_t>(next),
          std::min<Index>(64, ceil_div(vectors * kVectorBytes, groups))};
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
