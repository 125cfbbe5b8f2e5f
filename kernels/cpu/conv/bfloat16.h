// Weights that are packed in bfloat16. Each block of filters has a panel for each part. A panel has
// the steps of one *segment* after another; see indirection.h.
#pragma once

#include "kernels/cpu/conv/panels.h"
#include "kernels/cpu/gemm/bfloat16.h"

namespace acl {

struct Bfloat16Panels {
  Arithmetic arithmetic;
  Index segments, segment_depth;

  Index segment_steps() const { return arithmetic.steps(segment_depth); }

  Index steps() const { return segments * segment_steps(); }

  // That of the block whose earlier ones have so many padded columns.
  Factor panel(Word* words, Index padded_columns, Index width) const {
    return Factor::panel(arithmetic.unit, words + padded_columns * steps() * arithmetic.parts,
                         width, steps(), arithmetic.parts);
  }
};

}  // namespace acl
