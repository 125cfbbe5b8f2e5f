// Where roi_align reads. Bilinear sampling and averaging are both separable, so along each axis a
// bin is a short list of taps: pixels with weights. Samples that fall between the same two pixels
// are merged, which bounds the work by the image's size, however many samples there are.
#pragma once

#include "kernels/cpu/detection/roi.h"

namespace acl {

constexpr int kMaxLevels = 8;
constexpr int kWeightBits = 15;  // of the integer weights that quantized images take

struct Level {
  Image features;
  double scale;
  Index zero_point;
  Index block_channels;  // how many are transposed, or accumulated, at once
};

// What both directions start with. A strip is some rows of bins of one roi.
struct Sampling {
  Level levels[kMaxLevels];
  Index level_count;
  Image pooled;
  Index samples;  // per bin and axis; zero means one for each pixel of the bin
  Index aligned;
  Index taps_per_roi;
  Index strip_rows;
  Index sort_by_row;  // otherwise the strips of an image keep their rois' order
};

// The buffers of both directions. Unused levels are null, and so is kRoiLevels with one level.
enum RoiAlignBuffer { kRois, kRoiLevels, kInputs, kResult = kInputs + kMaxLevels + 1 };
constexpr int kMultipliers = kResult - 1, kTaps = kResult + 1, kOrder = kResult + 2;

template <class T>
struct Slice {
  const T *first, *last;

  const T* begin() const { return first; }
  const T* end() const { return last; }
  Index size() const { return last - first; }
};

template <class Weight>
struct Tap {
  std::int32_t pixel;
  Weight weight;
};

// The samples of one bin along one axis, in rising order, rounded step by step as torchvision's.
struct Samples {
  float start, bin;
  Index count;

  float operator[](Index i) const {
    return start + (float(bin < 0 ? count - 1 - i : i) + 0.5f) * bin / float(count);
  }

  // The first sample from `low` on that is not below `edge`. It is usually one of the next few.
  Index first_from(Index low, float edge) const {
    for (Index high = count, step = 0; low < high; ++step) {
      const Index probe = step < 3 ? low : (low + high) / 2;
      (*this)[probe] < edge ? low = probe + 1 : high = probe;
    }
    return low;
  }

  // Writes the taps of non-zero weight, by rising pixel, and returns their end.
  template <class Weight>
  Tap<Weight>* merge(Index length, Tap<Weight>* tap, const Tap<Weight>* limit) const {
    const Index inside = first_from(0, -1.f);
    Weight given = 0;
    // Integer weights are differences of a rounded running total, so their errors do not add up.
    const auto add = [&](Index pixel, float share, float total) {
      Weight weight = share / float(count);
      if constexpr (std::is_integral_v<Weight>) {
        weight = Weight(std::nearbyint(total / float(count) * (1 << kWeightBits))) - given;
        given += weight;
      }
      if (weight != 0 && tap < limit) *tap++ = {std::int32_t(pixel), weight};
    };
    Index i = inside, above = 0;  // the pixel above the last cell, which is owed `carried`
    float carried = 0;
    while (i < count) {
      const float first = (*this)[i];
      if (first > float(length)) break;
      const Index cell = std::min<Index>(std::floor(first), length - 1);
      if (cell != above && carried != 0) add(above, std::exchange(carried, 0), float(i - inside));
      const bool is_last = cell == length - 1;
      const Index end =
          first_from(i + 1, is_last ? std::nextafter(float(length), INFINITY) : float(cell + 1));
      const float last = end == i + 1 ? first : (*this)[end - 1], n = end - i;
      const float middle = ((first - float(cell)) + (last - float(cell))) * 0.5f;
      const float upper = is_last ? 0 : cell < 0 ? n : n * middle;
      if (cell >= 0) add(cell, (n - upper) + carried, float(end - inside) - upper);
      carried = upper, above = cell + 1, i = end;
    }
    if (carried != 0) add(above, carried, float(i - inside));
    return tap;
  }
};

// One roi's part of the table: where each bin's taps end, rows before columns, then the taps.
template <class Weight>
struct Taps {
  std::int32_t* ends;
  Tap<Weight>* taps;
  Index rows;

  Slice<Tap<Weight>> row(Index y) const { return {taps + ends[y], taps + ends[y + 1]}; }
  Slice<Tap<Weight>> column(Index x) const { return row(rows + x); }
};

struct Strip {
  Index roi, first_row, end_row;
};

// Every roi's taps, and the strips grouped by level and image.
template <class Weight>
class TapTable {
 public:
  TapTable(const Sampling& plan, Context& context)
      : plan_(plan),
        out_(plan.pooled),
        rois_(buffer<const Roi>(context, kRois)),
        levels_(buffer<const std::int32_t>(context, kRoiLevels)),
        words_(buffer<std::int32_t>(context, kTaps)),
        order_(buffer<Index>(context, kOrder)),
        strips_per_roi_(ceil_div(out_.h, plan.strip_rows)),
        starts_(order_ + out_.n * strips_per_roi_) {
    for (Index l = 0; l < plan.level_count; ++l) {
      first_key_[l + 1] = first_key_[l] + plan.levels[l].features.n * plan.levels[l].features.h;
    }
    parallel_ranges(context, out_.n, 16, [&](Index begin, Index end) {
      for (Index k = begin; k < end; ++k) place(k);
    });
    sort();
  }

  Taps<Weight> operator[](Index roi) const {
    const Index ends = out_.h + out_.w + 1;
    std::int32_t* first = words_ + roi * (ends + 2 * plan_.taps_per_roi);
    return {first, reinterpret_cast<Tap<Weight>*>(first + ends), out_.h};
  }

  Index level_of(Index roi) const { return levels_ ? levels_[roi] : 0; }

  Index image_of(Index roi) const {
    const Level& level = plan_.levels[level_of(roi)];
    return rois_[roi].owner(level.features.n, level.scale);
  }

  Slice<Index> strips() const { return {order_, starts_}; }

  Slice<Index> strips(Index level, Index image) const {
    return {order_ + starts_[key(level, image)], order_ + starts_[key(level, image + 1)]};
  }

  Strip strip(Index number) const {
    const Index row = number % strips_per_roi_ * plan_.strip_rows;
    return {number / strips_per_roi_, row, std::min(out_.h, row + plan_.strip_rows)};
  }

 private:
  void place(Index k) const {
    const Roi& roi = rois_[k];
    const Level& level = plan_.levels[level_of(k)];
    const float scale = level.scale, shift = plan_.aligned ? 0.5f : 0.f;
    const Taps<Weight> table = (*this)[k];
    std::fill_n(table.ends, out_.h + out_.w + 1, 0);
    if (!roi.is_usable(level.features.n, scale)) return;
    const auto place_axis = [&](float from, float to, Index length, Index bins,
                                std::int32_t* ends) {
      const float start = from * scale - shift, extent = (to * scale - shift) - start;
      const float bin = (plan_.aligned ? extent : std::max(extent, 1.f)) / float(bins);
      const Index count = plan_.samples ? plan_.samples : Index(std::ceil(bin));
      for (Index i = 0; i < bins; ++i) {
        const Samples samples{start + float(i) * bin, bin, count};
        ends[i + 1] = samples.merge(length, table.taps + ends[i], table.taps + plan_.taps_per_roi) -
                      table.taps;
      }
    };
    place_axis(roi.y1, roi.y2, level.features.h, out_.h, table.ends);
    place_axis(roi.x1, roi.x2, level.features.w, out_.w, table.ends + out_.h);
  }

  Index key(Index level, Index image) const {
    return first_key_[level] + image * plan_.levels[level].features.h;
  }

  // A counting sort. Strips that read the same rows then run together, and find them in the cache.
  void sort() const {
    const auto each_strip = [&](const auto& visit) {
      for (Index k = 0, number = 0; k < out_.n; ++k) {
        const Index image = key(level_of(k), image_of(k));
        for (Index y = 0; y < out_.h; y += plan_.strip_rows) {
          const auto taps = (*this)[k].row(y);
          visit(number++, image + (plan_.sort_by_row && taps.size() ? taps.first->pixel : 0));
        }
      }
    };
    const Index keys = first_key_[plan_.level_count];
    std::fill_n(starts_, keys + 2, 0);
    each_strip([&](Index, Index key) { ++starts_[key + 2]; });
    for (Index i = 2; i < keys + 2; ++i) starts_[i] += starts_[i - 1];
    each_strip([&](Index number, Index key) { order_[starts_[key + 1]++] = number; });
  }

  const Sampling& plan_;
  const Image out_;
  const Roi* rois_;
  const std::int32_t* levels_;
  std::int32_t* words_;
  Index* order_;
  Index strips_per_roi_;
  Index* starts_;  // of each key's strips in `order_`
  Index first_key_[kMaxLevels + 1] = {};
};

// Calls body(count, first) for groups of vectors that cover [first, end): as many groups of kMost
// as fit, then ever smaller ones. `count` is a compile-time constant.
template <int kMost, class Body>
ACL_INLINE void in_groups(Index first, Index end, const Body& body) {
  for (; first + kMost <= end; first += kMost) body(std::integral_constant<int, kMost>(), first);
  if constexpr (kMost > 1) in_groups<kMost / 2>(first, end, body);
}

}  // namespace acl
