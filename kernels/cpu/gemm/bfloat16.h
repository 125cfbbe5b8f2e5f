// Products of float32 matrices in bfloat16: rounding the factors, and multiplying them.
//
// With two *parts*, each number is the sum of a high bfloat16 and a low one, and a product is three
// products. The fourth, of the low parts, is below float32's own rounding over any useful depth.
#pragma once

#include "kernels/cpu/base/arena.h"
#include "kernels/cpu/gemm/ending.h"

namespace acl {

struct Arithmetic {
  MatrixUnit unit;
  Index parts;  // none for float32

  Index whole_depth() const { return parts ? 2 * granule(unit) : 1; }  // which wastes no steps
  Index steps(Index depth) const { return round_up(ceil_div(depth, 2), granule(unit)); }
};

// Room for a left factor.
inline Factor take_left(Arena& arena, Arithmetic arithmetic, Index rows, Index steps) {
  return Factor::left(arena.take<Word>(arithmetic.parts * Factor::left_size(rows, steps)), rows,
                      steps);
}

// Runs of `length` adjacent floats: `stride` apart, or else at the offset `stride` from a table's.
struct Lines {
  const float* first;
  Index stride, count, length;
  const float* const* table = nullptr;

  const float* operator[](Index i) const { return table ? table[i] + stride : first + i * stride; }
};

enum Side { kLeftFactor, kRightFactor };

// Writes a factor whose depth runs along the lines, or else across them. Zeros fill the last steps,
// and a panel's last vector. A left factor's rows are written in whole vectors.
void round_factor(Arithmetic arithmetic, Side side, Factor target, Lines source, bool is_along);

// A matrix in which one of the two strides is 1. `width` is a left factor's rows, or a panel's
// columns.
inline void round_matrix(Arithmetic arithmetic, Side side, Factor target, const float* first,
                         Index width, Index width_stride, Index depth, Index depth_stride) {
  const bool is_along = depth_stride == 1 && (width_stride != 1 || side == kLeftFactor);
  round_factor(arithmetic, side, target,
               is_along ? Lines{first, width_stride, width, depth}
                        : Lines{first, depth_stride, depth, width},
               is_along);
}

// Appends, to the `count` runs of the high parts, those that low parts add. Returns their number.
inline Index add_low_parts(Arithmetic arithmetic, Run* runs, Index count, Index left_part_stride,
                           Index panel_steps) {
  if (arithmetic.parts == 1) return count;
  for (Index i = 0; i < count; ++i) {
    runs[count + i] = runs[2 * count + i] = runs[i];
    runs[i].in_panel += panel_steps, runs[count + i].in_row += left_part_stride;  // smallest first
  }
  return 3 * count;
}

// The product of two factors whose depth is one run.
class RoundedProduct {
 public:
  RoundedProduct(Arithmetic arithmetic, Factor left, Factor panel, Index steps)
      : unit_(arithmetic.unit), left_(left), panel_(panel), runs_{{0, 0, steps}} {
    count_ =
        add_low_parts(arithmetic, runs_, 1, left.part_stride, panel.part_stride / panel.stride);
  }

  StepProduct of(Range group, Index vectors) const {
    return {left_.at(group.begin, 0).words,
            left_.stride * kWordBytes,
            panel_,
            group.size(),
            vectors,
            runs_,
            count_};
  }

  // Multiplies these rows, and finishes each where `end_of(row)` says: a target and an addend.
  template <class EndOf>
  void finish(Range rows, const Ending& ending, const void* next, const EndOf& end_of) const {
    Pipeline<Ending> pipeline(unit_, kBfloat16Steps);
    Upcoming upcoming = fetch_meanwhile(unit_, next, ending.vectors(), rows.size());
    Byte* targets[2][kMostGroupRows];
    const Byte* addends[2][kMostGroupRows];
    int turn = 0;
    for_each_group(unit_, rows, [&](Range group) {
      const Pixels pixels = {targets[turn ^= 1], addends[turn]};
      for (Index r = 0; r < group.size(); ++r) {
        const std::pair<float*, const float*> end = end_of(group.begin + r);
        pixels.targets[r] = reinterpret_cast<Byte*>(end.first);
        pixels.addends[r] = reinterpret_cast<const Byte*>(end.second);
      }
      pipeline.run(of(group, ending.vectors()), ending, pixels, upcoming);
    });
    pipeline.drain();
  }

 private:
  MatrixUnit unit_;
  Factor left_, panel_;
  Run runs_[3];
  Index count_;
};

}  // namespace acl
