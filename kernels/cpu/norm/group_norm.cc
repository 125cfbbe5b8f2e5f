// Group and instance norm of channels-last images, in two passes over memory. The first sums each
// channel over pieces of the pixels. Those sums are merged in float64 into a few numbers for each
// channel of each sample, which the second pass applies.
#include <cmath>

#include "kernels/cpu/norm/rescale.h"
#include "kernels/cpu/norm/totals.h"

namespace acl {
namespace {

struct GroupNormPlan {
  Index samples, pixels, groups, members;
  Index pieces;  // of each sample's pixels
  Index centres;
  double epsilon;
  Activation activation;

  Index channels() const { return groups * members; }

  // The pixels of an item, counted from the start of the batch.
  Range pixels_of(Index item) const {
    const Range own = piece_of(pixels, pieces, item % pieces);
    return {item / pieces * pixels + own.begin, item / pieces * pixels + own.end};
  }
};

// What a piece has for each channel. Sums are of differences from kOrigin, a value near the mean.
enum PieceRow { kOrigin, kSum, kSquares, kChanges, kProducts, kPieceRows };

// What a sample has for each channel. The gradient is kScale * cotangent + kSlope * (x - kCentre) +
// kShift.
enum SampleRow { kCentre, kScale, kShift, kSlope, kOfGamma, kOfBeta, kSampleRows };

constexpr Index kRun = 16;  // pixels that are summed in registers

template <bool kHasCotangent>
void sum_run(const GroupNormPlan& plan, const float* x, const float* cotangent, Range pixels,
             bool is_first, float* piece) {
  const Index channels = plan.channels();
  for_each_vector(channels, [&](Index c, Index lanes) ACL_LAMBDA {
    const auto read = [&](const float* from, Index row) ACL_LAMBDA {
      return load_first<Floats>(from + row * channels + c, lanes);
    };
    Floats sums[kPieceRows] = {};
    if (!is_first) sums[kOrigin] = read(piece, kOrigin);
    for (Index p = pixels.begin; is_first && plan.centres && p < pixels.end; ++p)
      sums[kOrigin] += read(x, p) * (1.f / pixels.size());
    for (Index p = pixels.begin; p < pixels.end; ++p) {
      __builtin_prefetch(x + (p + kRun) * channels + c, 0, 2);
      const Floats value = read(x, p) - sums[kOrigin];
      sums[kSum] += value, sums[kSquares] = multiply_add(value, value, sums[kSquares]);
      if (!kHasCotangent) continue;
      __builtin_prefetch(cotangent + (p + kRun) * channels + c, 0, 2);
      const Floats change = read(cotangent, p);
      sums[kChanges] += change, sums[kProducts] = multiply_add(change, value, sums[kProducts]);
    }
    ACL_UNROLL
    for (int row = 0; row < (kHasCotangent ? kPieceRows : kChanges); ++row) {
      if (!is_first && row != kOrigin) sums[row] += read(piece, row);
      store_first(piece + row * channels + c, sums[row], lanes);
    }
  });
}

// The pieces' sums for one group of one sample.
class Group {
 public:
  Group(const GroupNormPlan& plan, const float* sums, Index sample, Index group)
      : plan_(plan),
        sums_(sums + sample * plan.pieces * kPieceRows * plan.channels() + group * plan.members),
        count(double(plan.pixels) * plan.members) {
    const double origin = at(0, kOrigin, 0);
    double total = 0, squares = 0;
    for (Index piece = 0; piece < plan.pieces; ++piece) {
      const double pixels = plan.pixels_of(piece).size();
      for (Index c = 0; c < plan.members; ++c) {
        const double gap = at(piece, kOrigin, c) - origin, sum = at(piece, kSum, c);
        total += sum + pixels * gap;
        squares += at(piece, kSquares, c) + (plan.centres ? gap * (2 * sum + pixels * gap) : 0);
      }
    }
    const double excess = plan.centres ? total / count : 0;
    mean = origin + excess;
    scale = 1 / std::sqrt(std::max(squares / count - excess * excess, 0.0) + plan.epsilon);
  }

  double at(Index piece, PieceRow row, Index member) const {
    return sums_[(piece * kPieceRows + row) * plan_.channels() + member];
  }

 private:
  const GroupNormPlan& plan_;
  const float* sums_;

 public:
  double count, mean, scale;
};

// Calls body(group, its first channel, that channel's place in the first SampleRow).
template <class Body>
void for_each_group(const GroupNormPlan& plan, Context& context, const float* sums, float* vectors,
                    const Body& body) {
  const Index grain = ceil_div(2048, plan.pieces * plan.members);
  parallel_ranges(context, plan.samples * plan.groups, grain, [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) {
      const Index sample = i / plan.groups, first = i % plan.groups * plan.members;
      body(Group(plan, sums, sample, i % plan.groups), first,
           vectors + sample * kSampleRows * plan.channels() + first);
    }
  });
}

// Buffers: x; gamma, beta and a residual to add first, or null; room for each piece's rows and for
// each sample's; the result.
void group_norm(const GroupNormPlan& plan, Context& context) {
  const float *x = buffer<float>(context, 0), *gamma = buffer<float>(context, 1),
              *beta = buffer<float>(context, 2), *residual = buffer<float>(context, 3);
  float *sums = buffer<float>(context, 4), *vectors = buffer<float>(context, 5),
        *result = buffer<float>(context, 6);
  const float* source = residual ? result : x;
  const Index channels = plan.channels(), items = plan.samples * plan.pieces;
  parallel_for(context, items, 0, [&](Index item, void*) {
    const Range pixels = plan.pixels_of(item);
    for_each_chunk(pixels, kRun, [&](Range run) {
      for (Index i = run.begin * channels; residual && i < run.end * channels; ++i)
        result[i] = x[i] + residual[i];
      sum_run<false>(plan, source, nullptr, run, run.begin == pixels.begin,
                     sums + item * kPieceRows * channels);
    });
  });
  for_each_group(plan, context, sums, vectors, [&](const Group& group, Index first, float* own) {
    const float centre = group.mean;
    for (Index c = 0; c < plan.members; ++c) {
      const double scale = group.scale * (gamma ? gamma[first + c] : 1);
      own[kCentre * channels + c] = centre, own[kScale * channels + c] = scale;
      own[kShift * channels + c] = (beta ? beta[first + c] : 0) + (centre - group.mean) * scale;
    }
  });
  parallel_for(context, items, 0, [&](Index item, void*) {
    const Range pixels = plan.pixels_of(item);
    const float* own = vectors + item / plan.pieces * kSampleRows * channels;
    const Index start = pixels.begin * channels;
    rescale_pixels(
        {plan.activation, plan.pixels},
        {own + kCentre * channels, own + kScale * channels, own + kShift * channels},
        {0, pixels.size(), channels, source + start, channels, nullptr, result + start, channels});
  });
}
ACL_KERNEL(group_norm);

void find_slopes(const GroupNormPlan& plan, const Group& group, const float* gamma, float* own) {
  const Index channels = plan.channels();
  double mean = 0, slope = 0;
  for (Index c = 0; c < plan.members; ++c) {
    double changes = 0, products = 0;
    for (Index piece = 0; piece < plan.pieces; ++piece) {
      const double change = group.at(piece, kChanges, c);
      changes += change;
      products +=
          group.at(piece, kProducts, c) + change * (group.at(piece, kOrigin, c) - group.mean);
    }
    const double factor = group.scale * (gamma ? gamma[c] : 1);
    own[kOfGamma * channels + c] = products * group.scale, own[kOfBeta * channels + c] = changes;
    own[kScale * channels + c] = factor;
    mean += plan.centres ? factor * changes / group.count : 0;
    slope -= factor * products * group.scale * group.scale / group.count;
  }
  const float centre = group.mean;
  std::fill_n(own + kCentre * channels, plan.members, centre);
  std::fill_n(own + kSlope * channels, plan.members, slope);
  std::fill_n(own + kShift * channels, plan.members, (centre - group.mean) * slope - mean);
}

// Buffers: x, gamma or null, the cotangent; room as above; the gradients of x, gamma and beta, or
// null.
void group_norm_adjoint(const GroupNormPlan& plan, Context& context) {
  const float *x = buffer<float>(context, 0), *gamma = buffer<float>(context, 1),
              *cotangent = buffer<float>(context, 2);
  float *sums = buffer<float>(context, 3), *vectors = buffer<float>(context, 4),
        *gradient = buffer<float>(context, 5);
  const Index channels = plan.channels(), items = plan.samples * plan.pieces;
  parallel_for(context, items, 0, [&](Index item, void*) {
    const Range pixels = plan.pixels_of(item);
    for_each_chunk(pixels, kRun, [&](Range run) {
      sum_run<true>(plan, x, cotangent, run, run.begin == pixels.begin,
                    sums + item * kPieceRows * channels);
    });
  });
  for_each_group(plan, context, sums, vectors, [&](const Group& group, Index first, float* own) {
    find_slopes(plan, group, gamma ? gamma + first : nullptr, own);
  });
  for (int i = 0; i < 2; ++i) {
    add_item_sums(context, vectors + (kOfGamma + i) * channels, plan.samples,
                  kSampleRows * channels, channels, buffer<float>(context, 6 + i));
  }
  if (!gradient) return;
  parallel_for(context, items, 0, [&](Index item, void*) {
    const Range pixels = plan.pixels_of(item);
    const float* own = vectors + item / plan.pieces * kSampleRows * channels;
    for (Index p = pixels.begin; p < pixels.end; ++p) {
      for_each_vector(channels, [&](Index c, Index lanes) ACL_LAMBDA {
        const auto read = [&](const float* from, Index row) ACL_LAMBDA {
          return load_first<Floats>(from + row * channels + c, lanes);
        };
        const Floats rest =
            multiply_add(read(x, p) - read(own, kCentre), read(own, kSlope), read(own, kShift));
        store_first(gradient + p * channels + c,
                    multiply_add(read(cotangent, p), read(own, kScale), rest), lanes);
      });
    }
  });
}
ACL_KERNEL(group_norm_adjoint);

}  // namespace
}  // namespace acl
