// What depthwise convolution and its weight gradient share. Both run vectors over the channels and
// work on a *strip* of neighbouring outputs, so that each input vector, once loaded, meets every
// tap of its row of the window.
#pragma once

#include "kernels/cpu/conv/conv.h"

namespace acl {

constexpr int kStrip = kVectorRegisters >= 32 ? 8 : 7;

// A row of the window with kTaps adjacent taps and a stride of kStride. Every other window is taken
// one tap at a time, as <1, 1> with the stride folded into the step between inputs.
template <int kTaps, int kStride>
struct WindowRow {
  static constexpr int taps = kTaps, inputs = (kStrip - 1) * kStride + kTaps;

  // Calls meet(output, tap, value) for the strip whose first input is line[first * w_stride].
  // With kEdge, inputs outside [0, width) are skipped.
  template <bool kEdge, class Meet>
  ACL_INLINE static void sweep(const float* line, Index first, Index step, Index w_stride,
                               Index width, Index lanes, const Meet& meet) {
    Index offset = first * w_stride;
    ACL_UNROLL
    for (int i = 0; i < inputs; ++i, first += step, offset += step * w_stride) {
      const bool is_padding = kEdge && std::uint64_t(first) >= std::uint64_t(width);
      const Floats value = is_padding ? Floats{} : load_first<Floats>(line + offset, lanes);
      ACL_UNROLL
      for (int tap = 0; tap < kTaps; ++tap) {
        const int output = (i - tap) / kStride;
        if (i >= tap && (i - tap) % kStride == 0 && output < kStrip) meet(output, tap, value);
      }
    }
  }
};

// Calls body(row, step between inputs) with the fastest WindowRow that fits.
template <class Body>
void with_window_row(const Phase& columns, const Body& body) {
  const auto is = [&](Index taps, Index stride) {
    return columns.taps == taps && columns.stride == stride && columns.dilation == 1;
  };
  if (is(3, 1)) return body(WindowRow<3, 1>(), 1);
  if (is(3, 2)) return body(WindowRow<3, 2>(), 1);
  if (is(5, 1)) return body(WindowRow<5, 1>(), 1);
  if (is(5, 2)) return body(WindowRow<5, 2>(), 1);
  if (is(7, 1)) return body(WindowRow<7, 1>(), 1);
  body(WindowRow<1, 1>(), columns.stride);
}

// Calls body(first output, count, is_edge) for each strip of a row. An edge strip is short, or
// reaches into the padding.
template <class Body>
ACL_INLINE void for_each_strip(const Phase& columns, Index width, const Body& body) {
  for (Index x = 0; x < columns.outputs; x += kStrip) {
    const Index count = std::min<Index>(kStrip, columns.outputs - x);
    if (count == kStrip && columns.input(x, 0) >= 0 &&
        columns.input(x + kStrip - 1, columns.taps - 1) < width) {
      body(x, kStrip, std::false_type());
    } else {
      body(x, count, std::true_type());
    }
  }
}

}  // namespace acl
