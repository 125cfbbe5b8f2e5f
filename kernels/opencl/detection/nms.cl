// Greedy non-maximum suppression. After a merge sort the boxes are taken in rounds of ROUND, best
// first, so memory is linear. The whole device compares a round's boxes with each other and with
// those kept so far, and then one work-group settles which of them stay.

#define WORDS (ROUND / 32)
#define RUNS 16  // that are merged at once

typedef struct {
  long boxes, max_output, label_bytes;
  float lowest_score, overlap, half_ulp;  // half_ulp is that of `overlap`
  long slices;                            // of the kept boxes, each compared by an item
  long step;  // the length of the sorted runs, or the first box of the round
} NmsPlan;

typedef struct ALIGNED(16) {
  float x1, y1, x2, y2;
} Box;

typedef struct {
  Box box;
  ulong label;
  long index;
} Candidate;

#define INELIGIBLE 0xFFFFFFFFU

// A key's high half rises as the score falls. Its low half is the index, which settles ties.
__kernel void nms_keys(__global const Box* boxes, __global const float* scores,
                       __global ulong* keys, __global int* indices, __global int* count,
                       const NmsPlan plan) {
  const index_t i = get_global_id(0);
  if (i == 0) *count = 0;
  if (i < plan.max_output) indices[i] = -1;
  if (i >= plan.boxes) return;
  const Box box = boxes[i];
  const bool has_nan = isnan(box.x1) || isnan(box.y1) || isnan(box.x2) || isnan(box.y2);
  const uint bits = scores[i] == 0 ? 0 : as_uint(scores[i]);  // the two zeros tie
  const uint rank = bits >> 31 ? bits : bits ^ 0x7FFFFFFF;
  keys[i] = (ulong)(scores[i] >= plan.lowest_score && !has_nan ? rank : INELIGIBLE) << 32 | i;
}

// Each key counts the smaller ones in its set of runs, by binary searches that go in step.
__kernel void nms_merge(__global const ulong* restrict keys, __global ulong* restrict merged,
                        const NmsPlan plan) {
  const index_t i = get_global_id(0), run = plan.step;
  if (i >= plan.boxes) return;
  const index_t first = i & -(plan.step * RUNS), size = plan.boxes - first;
  const ulong key = keys[i];
  index_t smaller[RUNS] = {0};
  for (index_t stride = run; stride > 0; stride /= 2) {
    EACH (r, RUNS) {
      const long probe = (long)r * run + smaller[r] + stride - 1;
      const ulong other = keys[first + min(probe, (long)size - 1)];
      if ((smaller[r] < run) & (probe < size) & (other < key)) smaller[r] += stride;
    }
  }
  index_t place = first;
  EACH (r, RUNS) place += smaller[r];
  merged[place] = key;
}

__kernel void nms_gather(__global const ulong* keys, __global const Box* boxes,
                         __global const uchar* classes, __global Candidate* sorted,
                         __global uint* dropped, const NmsPlan plan) {
  const index_t i = get_global_id(0);
  if (i >= plan.boxes) return;
  Candidate candidate;
  candidate.index = (uint)keys[i], candidate.box = boxes[candidate.index], candidate.label = 0;
  for (int byte = 0; byte < plan.label_bytes; ++byte) {
    candidate.label = candidate.label << 8 | classes[candidate.index * plan.label_bytes + byte];
  }
  sorted[i] = candidate;
  dropped[i] = keys[i] >> 32 == INELIGIBLE;
}

static inline float area_of(Box box) { return (box.x2 - box.x1) * (box.y2 - box.y1); }

// The rounded IoU is over the limit if the exact one is over it by half an ulp. Near the limit the
// remainder is exact, so this needs no division, which not every device rounds correctly.
static inline bool clash(Candidate ours, __global const Candidate* other, NmsPlan plan) {
  const Box a = ours.box, b = other->box;
  const float width = fmin(a.x2, b.x2) - fmax(a.x1, b.x1);
  const float height = fmin(a.y2, b.y2) - fmax(a.y1, b.y1);
  const float shared = width * height, either = area_of(a) + area_of(b) - shared;
  return (width > 0) & (height > 0) & (ours.label == other->label) &
         (fma(-plan.overlap, either, shared) > plan.half_ulp * either);
}

// For each box of the round, WORDS items mark its rivals, which are the better boxes of the round
// that it clashes with. Further items compare it with the kept boxes.
__kernel void nms_compare(__global const Candidate* restrict sorted,
                          __global const Candidate* restrict kept,
                          __global const int* restrict count, __global uint* restrict rivals,
                          __global uint* restrict dropped, const NmsPlan plan) {
  const int i = get_global_id(0) % ROUND, word = get_global_id(0) / ROUND, so_far = *count;
  if (plan.step + i >= plan.boxes || word >= WORDS + plan.slices) return;
  if (so_far >= plan.max_output) return;
  sorted += plan.step;
  const Candidate ours = sorted[i];
  uint bits = 0;
  if (word >= WORDS) {
    const int share = (so_far + (int)plan.slices - 1) / (int)plan.slices;
    const int begin = (word - WORDS) * share, end = min(begin + share, so_far);
    for (int j = begin; j < end; ++j) bits |= clash(ours, kept + j, plan);
    if (bits) atomic_or(dropped + plan.step + i, 1U);
  } else if (word <= i / 32) {
#pragma unroll 8
    for (int bit = 0; bit < 32; ++bit) {
      const int j = min(word * 32 + bit, i);
      bits |= (uint)(clash(ours, sorted + j, plan) & (j < i)) << bit;
    }
    rivals[word * ROUND + i] = bits;
  }
}

// A box stays if none of its rivals does. Applying that to all boxes at once, until nothing
// changes, settles at least one more box each time, and usually all of them within a dozen times.
__kernel GROUP_OF(GROUP) void nms_settle(__global const Candidate* restrict sorted,
                                         __global const uint* restrict rivals,
                                         __global const uint* restrict dropped,
                                         __global Candidate* restrict kept,
                                         __global int* restrict indices, __global int* count,
                                         const NmsPlan plan) {
  SHARED uint staying[WORDS], flipped[WORDS];
  const int item = get_local_id(0), so_far = *count;
  const int size = so_far < plan.max_output ? min(plan.boxes - plan.step, (long)ROUND) : 0;
  for (int word = item; word < WORDS; word += GROUP) staying[word] = flipped[word] = 0;
  uint changes;
  do {
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = item; i < size; i += GROUP) {
      if (dropped[plan.step + i]) continue;
      uint beaten = 0;
#pragma unroll 8
      for (int word = 0; word <= i / 32; ++word) beaten |= rivals[word * ROUND + i] & staying[word];
      const uint bit = 1U << i % 32;
      if (!beaten != !!(staying[i / 32] & bit)) atomic_or(flipped + i / 32, bit);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    changes = 0;
    for (int word = 0; word < WORDS; ++word) changes |= flipped[word];
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    for (int word = item; word < WORDS && changes; word += GROUP) {
      staying[word] ^= flipped[word], flipped[word] = 0;
    }
  } while (changes);

  for (int i = item; i < size; i += GROUP) {
    const uint bit = 1U << i % 32, stays = (staying[i / 32] & bit) != 0;
    int place = so_far + popcount(staying[i / 32] & (bit - 1));
    for (int word = 0; word < i / 32; ++word) place += popcount(staying[word]);
    if (stays && place < plan.max_output) {
      kept[place] = sorted[plan.step + i], indices[place] = sorted[plan.step + i].index;
    }
    if (i == size - 1) *count = min((long)place + stays, plan.max_output);
  }
}
