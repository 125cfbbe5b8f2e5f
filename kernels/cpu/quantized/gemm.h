// The integer matrix product inside the dense 8-bit convolutions. A *step* of the depth is four
// bytes of each row, a quad or a pair, and a row of the *panel* holds one step for each filter.
#pragma once

#include "kernels/cpu/quantized/epilogue.h"

namespace acl {

constexpr int kTileRows = 6;

struct Int8Product {
  const Byte* const* inputs;  // row r starts at inputs[r] + input_offset
  Index input_offset;
  const Ints* panel;
  Index steps, vectors;  // the panel's height and width
  const Ints* start;     // the sums of row r start from start + r * start_stride
  Index start_stride;

  // Memory that is needed next. Each step fetches a little more of it.
  const char* upcoming;
  Index upcoming_step;

  // Fetches the panel that follows this one while `rows` rows pass over it.
  void prefetch_next_panel(Index rows) {
    upcoming = reinterpret_cast<const char*>(panel + steps * vectors);
    upcoming_step =
        std::min<Index>(64, ceil_div(vectors * kVectorBytes, ceil_div(rows, kTileRows)));
  }
};

// Writes kBlockVectors of sums for each of at most kTileRows `rows`.
void multiply_tile(Dot dot, Int8Product& product, Range rows, Ints* sums);

}  // namespace acl
