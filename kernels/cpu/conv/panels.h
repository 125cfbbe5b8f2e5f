// Packed weights. A group's filters are cut into *blocks* of a few vectors, and each block's panel
// holds [window row][window column][channel][filter], with the filters padded with zeros to whole
// vectors: the order in which the matrix product reads them.
#pragma once

#include "kernels/cpu/base/transpose.h"
#include "kernels/cpu/conv/conv.h"

namespace acl {

struct Block {
  Index group, first, columns;  // the filters [first, first + columns) of the group
  Index width;                  // of a row of the panel
  Index output_channel;
  Index padded_channel;  // the sum of the widths of all earlier blocks

  Block(const FilterBank& bank, Index block_columns, Index index) {
    const Index per_group = ceil_div(bank.filters, block_columns);
    group = index / per_group;
    first = index % per_group * block_columns;
    columns = std::min(block_columns, bank.filters - first);
    width = round_up(columns, kLanes);
    output_channel = group * bank.filters + first;
    padded_channel = group * round_up(bank.filters, kLanes) + first;
  }

  static Index count(const FilterBank& bank, Index block_columns) {
    return bank.groups * ceil_div(bank.filters, block_columns);
  }
};

// One row of a panel from `columns` adjacent values, or from zeros if they are null.
ACL_INLINE void pack_row(float* row, const float* values, Index columns) {
  for (Index i = 0; i < columns; i += kLanes) {
    store(row + i, values ? load_first<Floats>(values + i, columns - i) : Floats{});
  }
}

// The panel's rows for some channels of one tap. Either the filters or the channels are adjacent.
inline void pack_rows(float* rows, const float* weights, const FilterBank& bank, const Block& block,
                      Index y, Index x, Range channels) {
  ACL_ASSERT(bank.filter_stride == 1 || bank.channel_stride == 1);
  const float* first = weights + bank.at(block.group, y, x, channels.begin, block.first);
  if (bank.filter_stride == 1) {
    for (Index c = 0; c < channels.size(); ++c) {
      const float* values = first + c * bank.channel_stride;
      for (Index i = 0; i < block.columns; i += 16)
        __builtin_prefetch(values + 8 * bank.channel_stride + i);
      pack_row(rows + c * block.width, values, block.columns);
    }
    return;
  }
  if (block.columns < block.width) std::fill_n(rows, channels.size() * block.width, 0.f);
  transpose_matrix(rows, block.width, first, bank.filter_stride, block.columns, channels.size());
}

}  // namespace acl
