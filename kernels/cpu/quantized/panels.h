// The packed weights of the direct 8-bit convolution.
#pragma once

#include "kernels/cpu/quantized/epilogue.h"

namespace acl {

// There is a panel for each set of taps that a phase can meet, and each block. Its first row holds
// the sum of each filter's weights. The steps follow, in the order [tap row][tap column][channel],
// and then zeros.
struct PanelLayout {
  Index tap_step_y, tap_step_x, max_steps;
  MatrixUnit unit;

  // In vectors.
  Index offset(const FilterBank& bank, Index first_y, Index first_x, const Block& block) const {
    const Index set = first_y * std::min(tap_step_x, bank.w) + first_x;
    const Index channels = bank.groups * round_up(bank.filters, kLanes);
    return (set * channels + block.padded_channel) / kLanes * (max_steps + 1);
  }

  Factor rows_of(Ints* panel, const Block& block) const {
    return Factor::panel(unit, reinterpret_cast<Word*>(panel), block.width, max_steps + 1);
  }
};

}  // namespace acl
