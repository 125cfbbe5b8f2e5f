// The gradient of mirror, edge and wrap padding: each element is the sum of all its copies. Every
// row has one writer and a fixed order of sums, so the bits do not depend on the threads.
#include "kernels/cpu/base/kernel.h"
#include "kernels/cpu/simd/vector.h"

namespace acl {
namespace {

enum PadMode : Index { kConstant, kReflect, kSymmetric, kEdge, kWrap };

struct PadAdjointPlan {
  Index is_double;
  PadMode mode;
  Index axes, unit, rows_per_item;
};

struct PadAxis {
  Index length, before, after, inner_stride, padded_stride;

  // Calls visit(position) for every padded position that copies `index`, other than its own.
  template <class Visit>
  void for_each_copy(PadMode mode, Index index, const Visit& visit) const {
    const Index end = before + length + after;
    const auto every = [&](Index phase, Index period) {
      for (Index at = (before + phase) % period; at < end; at += period) {
        if (at != before + index) visit(at);
      }
    };
    if (mode == kEdge || length == 1) {
      for (Index at = 0; index == 0 && at < before; ++at) visit(at);
      for (Index at = before + length; index == length - 1 && at < end; ++at) visit(at);
    } else if (mode == kWrap) {
      every(index, length);
    } else {
      const Index period = mode == kReflect ? 2 * length - 2 : 2 * length;
      const Index mirrored = (period - index - (mode == kSymmetric)) % period;
      every(index, period);
      if (mirrored != index) every(mirrored, period);
    }
  }

  // Only elements this close to an end have copies.
  Index reach() const { return std::max(before, after) + 1; }
  bool has_copies(Index index) const {
    return before + after > 0 && (index < reach() || index >= length - reach());
  }
};

template <class T>
struct Folder {
  const PadAdjointPlan& plan;
  const PadAxis* axes;

  static void add(T* __restrict sum, const T* __restrict values, Index count) {
    for (Index i = 0; i < count; ++i) sum[i] += values[i];
  }

  void add_row(T* sum, const T* padded, bool is_first) const {
    const PadAxis& axis = axes[plan.axes - 1];
    const Index unit = plan.unit;
    if (is_first) {
      std::memcpy(sum, padded + axis.before * unit, axis.length * unit * sizeof(T));
    } else {
      add(sum, padded + axis.before * unit, axis.length * unit);
    }
    for (Index x = 0; x < axis.length; ++x) {
      if (!axis.has_copies(x)) x = axis.length - axis.reach();
      axis.for_each_copy(plan.mode, x,
                         [&](Index at) { add(sum + x * unit, padded + at * unit, unit); });
    }
  }

  // Sums every padded row that is a copy of the row at `index`.
  void add_rows(T* sum, const T* padded, const Index* index, Index depth, bool is_first) const {
    if (depth == plan.axes - 1) return add_row(sum, padded, is_first);
    const PadAxis& axis = axes[depth];
    add_rows(sum, padded + (axis.before + index[depth]) * axis.padded_stride, index, depth + 1,
             is_first);
    if (!axis.has_copies(index[depth])) return;
    axis.for_each_copy(plan.mode, index[depth], [&](Index at) {
      add_rows(sum, padded + at * axis.padded_stride, index, depth + 1, false);
    });
  }

  void run(Context& context) const {
    Index rows = 1;
    for (Index axis = 0; axis < plan.axes - 1; ++axis) rows *= axes[axis].length;
    const Index row_size = axes[plan.axes - 1].length * plan.unit;
    const auto fold_rows = [&](Index item, void* scratch) {
      Index* index = static_cast<Index*>(scratch);
      const Index begin = item * plan.rows_per_item;
      for (Index row = begin; row < std::min(rows, begin + plan.rows_per_item); ++row) {
        for (Index axis = plan.axes - 2, rest = row; axis >= 0; rest /= axes[axis--].length) {
          index[axis] = rest % axes[axis].length;
        }
        add_rows(buffer<T>(context, 2) + row * row_size, buffer<const T>(context, 0), index, 0,
                 true);
      }
    };
    parallel_for(context, ceil_div(rows, plan.rows_per_item), plan.axes * sizeof(Index), fold_rows);
  }
};

// Buffers: the padded cotangent, the axes; the dense sum. The last axis is padded.
void pad_adjoint(const PadAdjointPlan& plan, Context& context) {
  const PadAxis* axes = buffer<const PadAxis>(context, 1);
  plan.is_double ? Folder<double>{plan, axes}.run(context) : Folder<float>{plan, axes}.run(context);
}
ACL_KERNEL(pad_adjoint);

}  // namespace
}  // namespace acl
