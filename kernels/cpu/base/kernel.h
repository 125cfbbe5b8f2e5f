// What every kernel file includes. The directory is compiled once per instruction set, each time
// into a library of its own, so no inline function can leak from one into another.
#pragma once

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <type_traits>

#include "kernels/cpu/base/abi.h"

namespace acl {

using Byte = unsigned char;

// States what a microkernel relies on. It is checked in `make sanitize`'s build, and free
// elsewhere.
#define ACL_ASSERT(condition) \
  (kSanitized && !(condition) ? report_broken_contract(#condition, __FILE__, __LINE__) : void())

[[noreturn]] inline void report_broken_contract(const char* condition, const char* file, int line) {
  std::fprintf(stderr, "acl_jax: %s:%d: the kernel requires %s\n", file, line, condition);
  std::abort();
}

// Python reads these sources and fills each plan by the names and types declared here; see
// backends/abi/declarations.py. A plan's fields are Index, double, Byte, enums `: Index`, other
// such structs, and arrays of them.

enum DType : Index {
  kFloat16,
  kBfloat16,
  kFloat32,
  kFloat64,
  kInt8,
  kUint8,
  kInt16,
  kUint16,
  kInt32,
  kUint32,
  kInt64,
  kUint64
};

// A strided batch of images. The offset and strides count elements.
struct Image {
  Index offset, n, h, w, c, n_stride, h_stride, w_stride, c_stride;

  Index at(Index image, Index y, Index x, Index channel = 0) const {
    return offset + image * n_stride + y * h_stride + x * w_stride + channel * c_stride;
  }
};

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index multiple) { return ceil_div(a, multiple) * multiple; }

struct Range {
  Index begin, end;

  Index size() const { return end - begin; }
  bool empty() const { return end <= begin; }
};

// The piece numbered `index` when [0, total) is cut into `pieces` of nearly equal size.
inline Range piece_of(Index total, Index pieces, Index index) {
  const auto edge = [&](Index i) { return total / pieces * i + std::min(i, total % pieces); };
  return {edge(index), edge(index + 1)};
}

// Calls body(chunk) for chunks of `whole` of nearly equal size, none larger than `most`.
template <class Body>
void for_each_chunk(Range whole, Index most, const Body& body) {
  const Index chunks = ceil_div(whole.size(), most);
  for (Index i = 0; i < chunks; ++i) {
    const Range part = piece_of(whole.size(), chunks, i);
    body(Range{whole.begin + part.begin, whole.begin + part.end});
  }
}

// The same, but all chunks before the last are multiples of `unit`, unless that is above `most`.
template <class Body>
void for_each_whole_chunk(Range whole, Index most, Index unit, const Body& body) {
  if (unit > most) unit = 1;
  for_each_chunk({0, ceil_div(whole.size(), unit)}, most / unit, [&](Range units) {
    body(Range{whole.begin + units.begin * unit,
               std::min(whole.end, whole.begin + units.end * unit)});
  });
}

// Calls body(rows) for register tiles of nearly equal height, since a short last tile
// would not have enough independent sums to hide the latency of a multiply-add.
template <int kMostRows, class Body>
__attribute__((always_inline)) inline void for_each_even_tile(Index rows, const Body& body) {
  const unsigned tiles = ceil_div(rows, kMostRows), total = rows;
  const unsigned shortest = total / tiles, taller = total % tiles;
  for (Index tile = 0, row = 0; tile < tiles; ++tile) {
    const Index end = row + shortest + (tile < taller);
    body(Range{row, end});
    row = end;
  }
}

template <class T>
T* buffer(const Context& context, int index) {
  return static_cast<T*>(context.buffers[index]);
}

// Runs body(item, scratch) for each item, on the threads of the context.
template <class Body>
void parallel_for(Context& context, Index items, Index scratch_bytes, const Body& body) {
  context.spread(
      context, items, scratch_bytes,
      [](const void* closure, Index item, void* scratch) {
        (*static_cast<const Body*>(closure))(item, scratch);
      },
      &body);
}

// Runs body(begin, end) over [0, count), in pieces of `grain`.
template <class Body>
void parallel_ranges(Context& context, Index count, Index grain, const Body& body) {
  parallel_for(context, ceil_div(count, grain), 0,
               [&](Index item, void*) { body(item * grain, std::min(count, (item + 1) * grain)); });
}

// Calls body with `value`, which lies in [kFirst, kLast], as a compile-time constant.
template <int kFirst, int kLast, class Body>
__attribute__((always_inline)) inline void with_constant(Index value, const Body& body) {
  ACL_ASSERT(kFirst <= value && value <= kLast);
  if constexpr (kFirst == kLast) {
    body(std::integral_constant<int, kLast>());
  } else if (value == kLast) {
    body(std::integral_constant<int, kLast>());
  } else {
    with_constant<kFirst, kLast - 1>(value, body);
  }
}

const Kernel* add_to_library(const Kernel* kernel);

template <class Plan>
Plan plan_type(void (*)(const Plan&, Context&));

// Publishes `void name(const Plan&, Context&)` under its own name.
#define ACL_KERNEL(name)                                                 \
  const Kernel name##_entry = {#name, sizeof(decltype(plan_type(name))), \
                               [](const void* bytes, Context& context) { \
                                 decltype(plan_type(name)) plan;         \
                                 std::memcpy(&plan, bytes, sizeof plan); \
                                 name(plan, context);                    \
                               },                                        \
                               add_to_library(&name##_entry)}

}  // namespace acl
