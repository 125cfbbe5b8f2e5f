// Takes floats to the bytes of an int8 layer, and that layer's sums back to floats. The rows are
// dense; ops/quantized/conversion.py defines the arithmetic.
#include "kernels/cpu/quantized/epilogue.h"

namespace acl {
namespace {

struct RowsPlan {
  Index rows, columns, rows_per_item;
};

template <class Body>
void for_each_row(const RowsPlan& plan, Context& context, const Body& body) {
  parallel_ranges(context, plan.rows, plan.rows_per_item, [&](Index begin, Index end) {
    for (Index row = begin; row < end; ++row) body(row, row * plan.columns);
  });
}

// Stores round(steps(first, lanes)) + zero_point, clipped to a byte. NaN counts as zero.
template <class Steps>
ACL_INLINE void store_row(Byte* target, Index count, Index zero_point, const Steps& steps) {
  for (Index first = 0; first < count; first += kVectorBytes) {
    Ints whole[4] = {};
    ACL_UNROLL
    for (int v = 0; v < 4; ++v) {
      const Index at = first + v * kLanes;
      if (at >= count) break;
      const Floats x = steps(at, count - at);
      whole[v] = round_to_ints(x < 256 ? x : x == x ? splat<Floats>(256) : Floats{});
    }
    store_first(target + first, narrow(whole, splat<Shorts>(zero_point)), count - first);
  }
}

struct ToBytesPlan {
  RowsPlan shape;
  Index rows_per_gate, zero_point;
};

// Buffers: x; a row of gates for each image, or null; a factor for each column; bytes.
void to_bytes(const ToBytesPlan& plan, Context& context) {
  const float *gates = buffer<float>(context, 1), *factors = buffer<float>(context, 2);
  const Index columns = plan.shape.columns;
  for_each_row(plan.shape, context, [&](Index row, Index start) {
    const float* x = buffer<float>(context, 0) + start;
    const float* gate = gates ? gates + row / plan.rows_per_gate * columns : nullptr;
    store_row(buffer<Byte>(context, 3) + start, columns, plan.zero_point,
              [=](Index at, Index lanes) ACL_LAMBDA {
                Floats value = load_first<Floats>(x + at, lanes);
                if (gate) value *= load_first<Floats>(gate + at, lanes);
                return value * load_first<Floats>(factors + at, lanes);
              });
  });
}
ACL_KERNEL(to_bytes);

// Buffers: x; a factor for each column; bytes; each row's lowest value and its step.
void rows_to_bytes(const RowsPlan& plan, Context& context) {
  const float* factors = buffer<float>(context, 1);
  for_each_row(plan, context, [&](Index row, Index start) {
    const auto read = [x = buffer<float>(context, 0) + start, factors](Index at,
                                                                       Index lanes) ACL_LAMBDA {
      return load_first<Floats>(x + at, lanes) * load_first<Floats>(factors + at, lanes);
    };
    const Index whole = plan.columns / kLanes * kLanes;
    Floats high = splat<Floats>(read(0, 1)[0]), minus_low = -high;
    const auto include = [&](Floats value) ACL_LAMBDA {
      high = max_keeping_nan(high, value), minus_low = max_keeping_nan(minus_low, -value);
    };
    for (Index at = 0; at < whole; at += kLanes) include(read(at, kLanes));
    for (Index at = whole; at < plan.columns; ++at) include(splat<Floats>(read(at, 1)[0]));
    Floats ends[2] = {high, minus_low};
    fold<2>(ends, [](Floats a, Floats b) { return max_keeping_nan(a, b); });
    const float low = -ends[0][1];
    const float step = std::max(ends[0][0] / 255 - low / 255, std::numeric_limits<float>::min());
    float* range = buffer<float>(context, 3) + 2 * row;
    range[0] = low, range[1] = step;
    store_row(buffer<Byte>(context, 2) + start, plan.columns, 0,
              [&, per_step = 1 / step](Index at, Index lanes)
                  ACL_LAMBDA { return (read(at, lanes) - low) * per_step; });
  });
}
ACL_KERNEL(rows_to_bytes);

struct FinishRowsPlan {
  RowsPlan shape;
  RowEnding ending;
};

// Buffers: sums; the rows' ranges; each filter's total; bias and residual, or null; the result.
void finish_rows(const FinishRowsPlan& plan, Context& context) {
  const float *totals = buffer<float>(context, 2), *bias = buffer<float>(context, 3);
  const float *sums = buffer<float>(context, 0), *residual = buffer<float>(context, 4);
  float* result = buffer<float>(context, 5);
  const Clamp clamp(plan.ending.activation);
  for_each_row(plan.shape, context, [&](Index row, Index start) {
    const float* range = buffer<float>(context, 1) + 2 * row;
    for_each_vector(plan.shape.columns, [&](Index at, Index lanes) ACL_LAMBDA {
      Floats y = plan.ending(load_first<Floats>(sums + start + at, lanes), range,
                             load_first<Floats>(totals + at, lanes));
      if (bias) y += load_first<Floats>(bias + at, lanes);
      if (residual) y += load_first<Floats>(residual + start + at, lanes);
      store_first(result + start + at, clamp(y), lanes);
    });
    plan.ending.activation.apply(result + start, plan.shape.columns);
  });
}
ACL_KERNEL(finish_rows);

}  // namespace
}  // namespace acl
