// The adjoint of roi_align. An item owns a block of channels in a band of rows of one image, sums
// into a buffer that stays in its cache, and takes the rois in order. So no two threads add to
// one pixel, and the sums have the same bits on every run and with any number of threads.
#include "kernels/cpu/detection/roi_taps.h"

namespace acl {
namespace {

struct RoiAlignAdjointPlan {
  Sampling sampling;
  Index band_rows;
};

// The sums for rows [top, bottom), with `depth` floats at each pixel.
struct Band {
  float* sums;
  Index top, bottom, width, depth;

  float* row(Index y) const { return sums + (y - top) * width * depth; }

  Slice<Tap<float>> within(Slice<Tap<float>> taps) const {
    while (taps.size() && taps.first->pixel < top) ++taps.first;
    while (taps.size() && taps.last[-1].pixel >= bottom) --taps.last;
    return taps;
  }
};

// Spreads one row of bins over kCount vectors of channels. A lone vector may have only `lanes`.
template <int kCount>
void spread_row(Band band, Slice<Tap<float>> rows, Taps<float> taps, Index bins,
                const float* change, Index bin_stride, Index lanes) {
  for (Index bin = 0; bin < bins; ++bin, change += bin_stride) {
    Floats values[kCount];
    ACL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      values[i] = load_first<Floats>(change + i * kLanes, kCount == 1 ? lanes : kLanes);
    }
    const Slice<Tap<float>> columns = taps.column(bin);
    for (const Tap<float> y : rows) {
      float* row = band.row(y.pixel);
      for (const Tap<float> x : columns) {
        const Floats weight = splat<Floats>(y.weight * x.weight);
        float* sum = row + x.pixel * band.depth;
        ACL_UNROLL
        for (int i = 0; i < kCount; ++i, sum += kLanes) {
          store(sum, multiply_add(weight, values[i], load<Floats>(sum)));
        }
      }
    }
  }
}

// `change` points at the roi's first channel of the block. `tile` has room for all its bins.
void spread_roi(const Band& band, Taps<float> taps, const Image& out, const float* change,
                Index channels, float* tile) {
  Index first = 0, end = out.h;
  while (first < end && !band.within(taps.row(first)).size()) ++first;
  while (first < end && !band.within(taps.row(end - 1)).size()) --end;
  change += first * out.h_stride;
  Index stride = out.w_stride;
  if (out.c_stride != 1) {
    transpose_in_order(tile, band.depth, change, out.c_stride, channels, (end - first) * out.w);
    change = tile, stride = band.depth;
  }
  for (Index y = first; y < end; ++y, change += out.w * stride) {
    const Slice<Tap<float>> rows = band.within(taps.row(y));
    const auto spread = [&](auto count, Index vector) {
      Band group = band;
      group.sums += vector * kLanes;
      spread_row<count()>(group, rows, taps, out.w, change + vector * kLanes, stride,
                          channels - vector * kLanes);
    };
    in_groups<8>(0, channels / kLanes, spread);
    if (channels % kLanes) spread(std::integral_constant<int, 1>(), channels / kLanes);
  }
}

void write_band(const Band& band, float* target, const Image& in, Index channels) {
  const Index pixels = (band.bottom - band.top) * band.width;
  if (in.c_stride != 1) {
    for (Index p = 0; p < pixels; p += 128) {  // a run that stays in the first-level cache
      transpose_in_order(target + p, in.c_stride, band.sums + p * band.depth, band.depth,
                         std::min<Index>(128, pixels - p), channels);
    }
    return;
  }
  for (Index p = 0; p < pixels; ++p) {
    for (Index c = 0; c < channels; c += kLanes) {
      store_first(target + p * in.w_stride + c, load<Floats>(band.sums + p * band.depth + c),
                  channels - c);
    }
  }
}

// Everything is dense and float32. The one input is the cotangent, and a strip is a whole roi.
void roi_align_adjoint(const RoiAlignAdjointPlan& plan, Context& context) {
  const TapTable<float> table(plan.sampling, context);
  const Image &in = plan.sampling.levels[0].features, &out = plan.sampling.pooled;
  const Index block = plan.sampling.levels[0].block_channels, depth = round_up(block, kLanes);
  const Index blocks = ceil_div(in.c, block), bands = ceil_div(in.h, plan.band_rows);
  const Index sums = plan.band_rows * in.w * depth;
  const Index tile = out.c_stride == 1 ? 0 : out.h * out.w * depth;

  const auto sum_band = [&](Index item, void* scratch) {
    const Index channel = item % blocks * block, channels = std::min(block, in.c - channel);
    const Index top = item / blocks % bands * plan.band_rows, image = item / blocks / bands;
    const Band band{static_cast<float*>(scratch), top, std::min(in.h, top + plan.band_rows), in.w,
                    depth};
    std::fill(band.sums, band.row(band.bottom), 0.f);
    for (const Index k : table.strips(0, image)) {
      spread_roi(band, table[k], out,
                 buffer<const float>(context, kInputs) + out.at(k, 0, 0, channel), channels,
                 band.sums + sums);
    }
    write_band(band, buffer<float>(context, kResult) + in.at(image, top, 0, channel), in, channels);
  };
  parallel_for(context, in.n * bands * blocks, (sums + tile) * sizeof(float), sum_band);
}
ACL_KERNEL(roi_align_adjoint);

}  // namespace
}  // namespace acl
