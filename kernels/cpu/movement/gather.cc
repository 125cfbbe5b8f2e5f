// The kernel behind every operator that only moves data. Each axis pairs source offsets with
// destination offsets, in a few evenly spaced runs; see backends/cpu/movement/gather.py. The
// innermost axis is the columns, or a shuffle that stands for them, and the axis before it is the
// rows.
#include "kernels/cpu/movement/shuffle.h"

namespace acl {
namespace {

struct GatherPlan {
  Index dst_offset, src_offset, axes, unit, rows_per_item, rows_per_tile;
  Byte fill[16];
  ShufflePlan shuffle;
};

struct Axis {
  Index first_run, runs, length;
};

struct Run {
  Index length, dst, dst_step, src, src_step, fills;
};

class Gather {
 public:
  Gather(const GatherPlan& plan, const Context& context)
      : plan_(plan),
        axes_(buffer<const Axis>(context, 1)),
        runs_(buffer<const Run>(context, 2)),
        row_axis_(plan.axes - (plan.shuffle.vector_bytes ? 1 : 2)),
        fill_(plan.fill),
        shuffle_{plan.shuffle, buffer<const Index>(context, 3), buffer<const Byte>(context, 4),
                 fill_} {}

  Index rows_from(Index axis) const {
    return axis > row_axis_ ? 1 : axes_[axis].length * rows_from(axis + 1);
  }

  // Moves rows [begin, end) of those under one position of the earlier axes. A null source fills.
  void move(Index axis, Index begin, Index end, Byte* dst, const Byte* src) const {
    const Index inner = rows_from(axis + 1);
    const Index first = begin / inner, last = ceil_div(end, inner);
    Index start = 0;
    const Run* run = runs_ + axes_[axis].first_run;
    for (; start < last; start += run->length, ++run) {
      const Index from = std::max(first, start), to = std::min(last, start + run->length);
      const Index stride = axis == row_axis_ ? plan_.rows_per_tile : 1;
      for (Index i = from; i < to; i += stride) {
        Byte* target = dst + run->dst + (i - start) * run->dst_step;
        const Byte* source =
            src && !run->fills ? src + run->src + (i - start) * run->src_step : nullptr;
        if (axis == row_axis_) {
          move_rows(target, source, {std::min(stride, to - i), run->dst_step, run->src_step});
        } else {
          move(axis + 1, std::max<Index>(begin - i * inner, 0), std::min(end - i * inner, inner),
               target, source);
        }
      }
    }
  }

 private:
  void move_rows(Byte* dst, const Byte* src, Steps rows) const {
    if (plan_.shuffle.vector_bytes) return shuffle_.run(dst, src, rows);
    const Axis& axis = axes_[row_axis_ + 1];
    for (const Run* run = runs_ + axis.first_run; run < runs_ + axis.first_run + axis.runs; ++run) {
      const Steps columns{run->length, run->dst_step, run->src_step};
      if (!src || run->fills) {
        move_grid<true>(dst + run->dst, fill_.bytes, rows, columns, plan_.unit);
      } else if (!is_in_place(dst + run->dst, src + run->src, rows, columns)) {
        move_grid<false>(dst + run->dst, src + run->src, rows, columns, plan_.unit);
      }
    }
  }

  static bool is_in_place(const Byte* dst, const Byte* src, Steps rows, Steps columns) {
    return dst == src && rows.dst == rows.src && columns.dst == columns.src;
  }

  const GatherPlan& plan_;
  const Axis* axes_;
  const Run* runs_;
  Index row_axis_;
  FillPattern fill_;
  Shuffle shuffle_;
};

// Buffers: source, axes, runs, shuffle offsets, shuffle masks; destination.
void gather(const GatherPlan& plan, Context& context) {
  ACL_ASSERT(plan.axes >= (plan.shuffle.vector_bytes ? 1 : 2));
  ACL_ASSERT(plan.unit > 0 && plan.rows_per_item > 0 && plan.rows_per_tile > 0);
  const Gather mover(plan, context);
  const Byte* src = buffer<const Byte>(context, 0) + plan.src_offset;
  Byte* dst = buffer<Byte>(context, 5) + plan.dst_offset;
  parallel_ranges(context, mover.rows_from(0), plan.rows_per_item,
                  [&](Index begin, Index end) { mover.move(0, begin, end, dst, src); });
}
ACL_KERNEL(gather);

}  // namespace
}  // namespace acl
