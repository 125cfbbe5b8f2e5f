// Transposes a batch of dense matrices. An item is a band across the longer side.
#include "kernels/cpu/base/transpose.h"

namespace acl {
namespace {

struct TransposePlan {
  Index images, rows, columns, element_bytes;
};

template <class T>
void transpose_as(const TransposePlan& plan, Context& context) {
  const Index rows = plan.rows, columns = plan.columns, longer = std::max(rows, columns);
  const Index band = round_up(ceil_div(16 << 10, std::min(rows, columns)), 64),
              bands = ceil_div(longer, band);
  const Index grain = ceil_div(16 << 10, std::min(band, longer) * std::min(rows, columns));
  parallel_ranges(context, plan.images * bands, grain, [&](Index begin, Index end) {
    for (Index item = begin; item < end; ++item) {
      const Index first = item % bands * band, count = std::min(band, longer - first);
      const T* source = buffer<const T>(context, 0) + item / bands * rows * columns;
      T* target = buffer<T>(context, 1) + item / bands * rows * columns;
      if (rows < columns) {
        transpose_matrix(target + first * rows, rows, source + first, columns, rows, count);
        continue;
      }
      // A few columns at a time, so that each row of the target is written in one stretch.
      for (Index x = 0; x < columns; x += 16) {
        transpose_matrix(target + x * rows + first, rows, source + first * columns + x, columns,
                         count, std::min<Index>(16, columns - x));
      }
    }
  });
}

// Buffers: source; target.
void transpose_images(const TransposePlan& plan, Context& context) {
  if (plan.element_bytes == 1) return transpose_as<std::uint8_t>(plan, context);
  if (plan.element_bytes == 2) return transpose_as<std::uint16_t>(plan, context);
  transpose_as<float>(plan, context);
}
ACL_KERNEL(transpose_images);

}  // namespace
}  // namespace acl
