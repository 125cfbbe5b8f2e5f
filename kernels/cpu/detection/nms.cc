// Greedy non-maximum suppression. Each box, best first, is compared with the boxes kept so far, so
// memory is linear, a box is dropped at its first overlap, and the work stops with the last output.
#include <cmath>

#include "kernels/cpu/base/kernel.h"
#include "kernels/cpu/simd/vector.h"

namespace acl {
namespace {

struct NmsPlan {
  Index boxes, max_output;
  double iou_threshold, score_threshold;  // both are float32 values
  Index label_bytes;                      // of each class; zero without classes
  Index lists;                            // a power of two; classes are hashed into them
};

struct Box {
  float x1, y1, x2, y2;

  float area() const { return (x2 - x1) * (y2 - y1); }
  bool has_nan() const { return std::isunordered(x1, y1) || std::isunordered(x2, y2); }

  float iou(const Box& other) const {
    const float width = std::max(0.f, std::min(x2, other.x2) - std::max(x1, other.x1));
    const float height = std::max(0.f, std::min(y2, other.y2) - std::max(y1, other.y1));
    return width * height / (area() + other.area() - width * height);
  }
};

struct Candidate {
  unsigned key;  // rises as the score falls
  int index;
};

constexpr Index kShelf = 64, kMaxLists = 256;

// Kept boxes, a field at a time. A place that is all zeros overlaps nothing.
struct Shelf {
  float x1[kShelf], y1[kShelf], x2[kShelf], y2[kShelf], share[kShelf];
  Index label[kShelf];
};

// A stable radix sort, so that the lower index wins a tie. The result is in `spare`.
void sort_into(Candidate* spare, Candidate* candidates, Index count) {
  constexpr int kBits = 11, kDigits = 1 << kBits;
  for (int shift = 0; shift < 32; shift += kBits) {
    std::uint32_t starts[kDigits + 1] = {};
    for (Index i = 0; i < count; ++i) ++starts[(candidates[i].key >> shift) % kDigits + 1];
    for (int digit = 1; digit < kDigits; ++digit) starts[digit] += starts[digit - 1];
    for (Index i = 0; i < count; ++i) {
      spare[starts[(candidates[i].key >> shift) % kDigits]++] = candidates[i];
    }
    std::swap(candidates, spare);
  }
}

ACL_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
ACL_INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }

class Suppression {
 public:
  // Buffers: boxes, scores, classes or null; indices, count, candidates twice over, shelves.
  Suppression(const NmsPlan& plan, Context& context)
      : plan_(plan),
        context_(context),
        boxes_(buffer<const Box>(context, 0)),
        classes_(buffer<const Byte>(context, 2)),
        sorted_(buffer<Candidate>(context, 5)),
        threshold_(plan.iou_threshold),
        share_(plan.iou_threshold / (1 + plan.iou_threshold) * (1 - 1e-5)) {}

  void run() {
    const Index count = rank_candidates();
    std::int32_t* indices = buffer<std::int32_t>(context_, 3);
    Index kept = 0;
    for (Index first = 0; first < count && kept < plan_.max_output; first += kRound) {
      const Index size = std::min(kRound, count - first);
      const bool screened = kept >= kWorthSharing;
      bool dropped[kRound] = {};
      if (screened) screen(sorted_ + first, size, dropped);
      for (Index i = 0; i < size && kept < plan_.max_output; ++i) {
        const std::int32_t index = sorted_[first + i].index;
        if (dropped[i] || is_suppressed(index, screened ? list_of(index).screened : 0)) continue;
        keep(index);
        indices[kept++] = index;
      }
    }
    std::fill(indices + kept, indices + plan_.max_output, -1);
    *buffer<std::int32_t>(context_, 4) = kept;
  }

 private:
  // All threads compare a round of candidates with the boxes that earlier rounds kept. One thread
  // then compares those that remain with each other.
  static constexpr Index kRound = 256, kWorthSharing = 512;

  struct List {
    Shelf* shelves;
    Index size, screened;
  };

  Index label_of(Index index) const {
    switch (plan_.label_bytes) {
      case 0:
        return 0;
      case 1:
        return classes_[index];
      case 2:
        return load<std::int16_t>(classes_ + 2 * index);
      case 4:
        return load<std::int32_t>(classes_ + 4 * index);
      default:
        return load<std::int64_t>(classes_ + 8 * index);
    }
  }

  List& list_of(Index index) { return lists_[label_of(index) & (plan_.lists - 1)]; }

  Index rank_candidates() {
    const float* scores = buffer<const float>(context_, 1);
    Candidate* found = sorted_ + plan_.boxes;
    Index count = 0;
    for (Index i = 0; i < plan_.boxes; ++i) {
      if (!(scores[i] >= float(plan_.score_threshold)) || boxes_[i].has_nan()) continue;
      const float score = scores[i] + 0.f;  // the two zeros tie
      const auto bits = load<std::uint32_t>(&score);
      found[count++] = {bits >> 31 ? bits : bits ^ 0x7fffffff, std::int32_t(i)};
      ++list_of(i).size;
    }
    sort_into(sorted_, found, count);
    Shelf* next = buffer<Shelf>(context_, 6);
    for (Index i = 0; i < plan_.lists; ++i) {
      lists_[i].shelves = next;
      next += ceil_div(std::min(std::exchange(lists_[i].size, 0), plan_.max_output), kShelf);
    }
    return count;
  }

  void screen(const Candidate* candidates, Index count, bool* dropped) {
    for (Index i = 0; i < plan_.lists; ++i) lists_[i].screened = lists_[i].size;
    parallel_ranges(context_, count, 8, [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) dropped[i] = is_suppressed(candidates[i].index, 0);
    });
  }

  // IoU > t means intersection > t / (1 + t) * (area + other area). A box's share is a little
  // less than its part of that bound, which lets vectors rule out most pairs with no division.
  float share_of(const Box& box) const { return std::max(0.f, share_ * box.area()); }

  bool is_suppressed(Index index, Index from) {
    const List& list = list_of(index);
    const Box box = boxes_[index];
    const Floats x1 = splat<Floats>(box.x1), y1 = splat<Floats>(box.y1);
    const Floats x2 = splat<Floats>(box.x2), y2 = splat<Floats>(box.y2);
    const Floats share = splat<Floats>(share_of(box));
    const Shelf* end = list.shelves + ceil_div(list.size, kShelf);
    for (const Shelf* shelf = list.shelves + from / kShelf; shelf < end; ++shelf) {
      const auto excess = [&](Index i) {
        const Floats width =
            smaller(x2, load<Floats>(shelf->x2 + i)) - larger(x1, load<Floats>(shelf->x1 + i));
        const Floats height =
            smaller(y2, load<Floats>(shelf->y2 + i)) - larger(y1, load<Floats>(shelf->y1 + i));
        return multiply_add(larger(width, Floats{}), height, -load<Floats>(shelf->share + i));
      };
      Floats most = {};
      ACL_UNROLL
      for (Index i = 0; i < kShelf; i += kLanes) most = larger(excess(i), most);
      if (!greater_lanes(most, share)) continue;
      for (Index i = 0; i < kShelf; i += kLanes) {
        for (unsigned lanes = greater_lanes(excess(i), share); lanes; lanes &= lanes - 1) {
          const Index at = i + __builtin_ctz(lanes);
          const Box other{shelf->x1[at], shelf->y1[at], shelf->x2[at], shelf->y2[at]};
          if (shelf->label[at] == label_of(index) && other.iou(box) > threshold_) return true;
        }
      }
    }
    return false;
  }

  void keep(Index index) {
    List& list = list_of(index);
    Shelf& shelf = list.shelves[list.size / kShelf];
    const Index at = list.size++ % kShelf;
    if (at == 0) shelf = {};
    const Box& box = boxes_[index];
    shelf.x1[at] = box.x1, shelf.y1[at] = box.y1, shelf.x2[at] = box.x2, shelf.y2[at] = box.y2;
    shelf.share[at] = share_of(box), shelf.label[at] = label_of(index);
  }

  const NmsPlan& plan_;
  Context& context_;
  const Box* boxes_;
  const Byte* classes_;
  Candidate* sorted_;
  const float threshold_, share_;
  List lists_[kMaxLists] = {};
};

void nms(const NmsPlan& plan, Context& context) { Suppression(plan, context).run(); }
ACL_KERNEL(nms);

}  // namespace
}  // namespace acl
