// Copies images so that each pixel's channels are adjacent.
#define ELEMENT unit_t
#include "channel_packs.cl"

typedef struct {
  Image source, target;
  Walk walk;
} ChannelsLastPlan;

__kernel void channels_last(__global const ELEMENT* restrict source,
                            __global ELEMENT* restrict target, const ChannelsLastPlan plan) {
  const Position at = walk_to(plan.walk, get_global_id(0));
  if (at.c >= plan.target.c) return;
  Pack pack;
  EACH (i, PACK) pack.at[i] = source[offset_of(plan.source, at.n, at.y, at.x, at.c + i)];
  store_pack(target, plan.target, at, pack);
}
