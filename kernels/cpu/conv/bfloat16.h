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

  // That of the block whose earlier ones have so many padded columns.
  Rounded panel(Word* words, Index padded_columns, Index width) const {
    const Index steps = segments * segment_steps();
    return {words + padded_columns * steps * arithmetic.parts, width, width * steps};
  }

  static const Word* following(Rounded panel, Index parts) {
    return panel.words + parts * panel.part_stride;
  }
};

}  // namespace acl
