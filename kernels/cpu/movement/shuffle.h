// Runs a shuffle that backends/cpu/movement/shuffle.py compiled: a small block of bytes, rearranged
// one output vector at a time.
#pragma once

#include "kernels/cpu/movement/strided_copy.h"

namespace acl {

constexpr int kMaxLoads = 6;

struct ShufflePlan {
  Index vector_bytes, lane_bytes;
  Index groups[kMaxLoads + 1];  // how many vectors read 0, 1, 2, ... loads of the source
};

struct Shuffle {
  const ShufflePlan& plan;
  const Index* offsets;  // for each vector: its destination, then each load and its mask
  const Byte* masks;     // each says which lanes a load supplies
  const FillPattern& fill;

  // Rearranges `blocks.count` blocks. A null source fills them.
  void run(Byte* dst, const Byte* src, Steps blocks) const {
#if defined(ACL_ISA_avx512)
    if (plan.vector_bytes == 64 && plan.lane_bytes == 1) {
      return run_as<Vector<std::int8_t, 64>>(dst, src, blocks);
    }
    if (plan.vector_bytes == 64) return run_as<Vector<std::int32_t, 64>>(dst, src, blocks);
#endif
#if defined(ACL_ISA_avx512) || defined(ACL_ISA_avx2)
    if (plan.vector_bytes == 32) return run_as<Vector<std::int32_t, 32>>(dst, src, blocks);
#endif
#if !defined(ACL_ISA_portable)
    run_as<Vector<std::int8_t, 16>>(dst, src, blocks);
#endif
  }

 private:
  template <class V>
  void run_as(Byte* dst, const Byte* src, Steps blocks) const {
    const V pattern = load<V>(fill.bytes);
    for (Index block = 0; block < blocks.count; ++block) {
      Byte* to = dst + block * blocks.dst;
      if (src) {
        run_groups<V, 0>(to, src + block * blocks.src, offsets, masks, pattern);
        continue;
      }
      const Index* offset = offsets;
      for (int loads = 0; loads <= kMaxLoads; ++loads) {
        for (Index i = 0; i < plan.groups[loads]; ++i, offset += 1 + 2 * loads) {
          store(to + *offset, pattern);
        }
      }
    }
  }

  template <class V, int kLoads>
  ACL_INLINE void run_groups(Byte* dst, const Byte* src, const Index* offset, const Byte* mask,
                             V pattern) const {
    for (Index left = plan.groups[kLoads]; left > 0; --left) {
      V value = pattern;
      ACL_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        value =
            take_lanes(value, load<V>(src + offset[1 + 2 * i]), load<V>(mask + offset[2 + 2 * i]));
      }
      store(dst + offset[0], value);
      offset += 1 + 2 * kLoads;
    }
    if constexpr (kLoads < kMaxLoads) run_groups<V, kLoads + 1>(dst, src, offset, mask, pattern);
  }
};

}  // namespace acl
