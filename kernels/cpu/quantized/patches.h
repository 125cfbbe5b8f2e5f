// Copies the window of each output pixel into a row of its own, for the integer matrix product.
//
// The float kernels read their input in place. Bytes are cheap to copy, and the copy is where
// values take the sign that the dot product wants, bytes widen to int16, padding appears, and three
// channels stop being a special case.
#pragma once

#include "kernels/cpu/quantized/epilogue.h"

namespace acl {

// Writes kChunk values at a time, and so up to a vector past the end of each row. Quads hold
// encoded values; pairs hold values less the zero point.
template <bool kAsQuads, int kChunk>
class PatchWriter {
 public:
  PatchWriter(const Int8Layer& layer, const Byte* data, const Phase& rows, const Phase& columns)
      : in_(layer.input),
        rows_(rows),
        columns_(columns),
        encoding_(layer.encoding),
        channels_(layer.bank.channels),
        end_(data + in_.at(in_.n - 1, in_.h - 1, in_.w - 1, in_.c)) {}

  // `data` is the input's buffer, moved to the group's first channel.
  void write(Byte* patches, Index patch_stride, const Byte* data, Range pixels) const {
    Range whole{0, 0};  // the outputs for which a row of the window is one stretch of input
    if (in_.w_stride * columns_.dilation == channels_ || columns_.taps == 1) {
      whole = {columns_.inside(0, in_.w).begin, columns_.inside(columns_.taps - 1, in_.w).end};
    }
    for_each_row(rows_, columns_, pixels, [&](Index image, Index y, Range xs, Index first) {
      const PatchWriter self = *this;  // like these numbers, out of reach of the stores
      const Index run = columns_.taps * channels_, step = columns_.stride * in_.w_stride,
                  stride = patch_stride;
      const Index begin = std::clamp(whole.begin, xs.begin, xs.end);
      const Index end = std::clamp(whole.end, begin, xs.end);
      for (Index ty = 0; ty < rows_.taps; ++ty) {
        Byte* to = patches + first * stride + ty * run * kSize;
        const Index input_y = rows_.input(y, ty);
        if (input_y < 0 || input_y >= in_.h) {
          for (Index x = xs.begin; x < xs.end; ++x, to += stride) self.pad(to, run);
          continue;
        }
        const Byte* line = data + in_.at(image, input_y, 0);
        for (Index x = xs.begin; x < begin; ++x, to += stride) self.tap_by_tap(to, line, x);
        const Byte* from = line + columns_.input(begin, 0) * in_.w_stride;
        Index x = begin;
        if (run <= kChunk && end_ - from >= (end - begin) * step + kChunk) {  // a first layer's
          for (; x < end; ++x, to += stride, from += step) self.put(to, load<Chunk>(from));
        }
        for (; x < end; ++x, to += stride, from += step) self.copy(to, from, run);
        for (; x < xs.end; ++x, to += stride) self.tap_by_tap(to, line, x);
      }
    });
  }

 private:
  static constexpr int kSize = kAsQuads ? 1 : 2;
  using Chunk = Vector<Byte, kChunk>;

  ACL_INLINE void put(Byte* to, Chunk stored) const {
    if constexpr (kAsQuads) {
      store(to, stored ^ Byte(encoding_.flip));
    } else {
      store(to, encoding_.centred(stored));
    }
  }

  ACL_INLINE void copy(Byte* to, const Byte* from, Index count) const {
    if (__builtin_expect(end_ - from < count + kChunk, 0)) {
      for (Index i = 0; i < count; i += kChunk)
        put(to + i * kSize, load_first<Chunk>(from + i, count - i));
      return;
    }
    put(to, load<Chunk>(from));
    for (Index i = kChunk; i < count; i += kChunk) put(to + i * kSize, load<Chunk>(from + i));
  }

  ACL_INLINE void pad(Byte* to, Index count) const {
    const Chunk zero = splat<Chunk>(encoding_.zero_point ^ encoding_.flip);
    for (Index i = 0; i < count; i += kChunk) put(to + i * kSize, zero);
  }

  ACL_INLINE void tap_by_tap(Byte* to, const Byte* line, Index x) const {
    for (Index tx = 0; tx < columns_.taps; ++tx, to += channels_ * kSize) {
      const Index input_x = columns_.input(x, tx);
      if (input_x < 0 || input_x >= in_.w) {
        pad(to, channels_);
      } else {
        copy(to, line + input_x * in_.w_stride, channels_);
      }
    }
  }

  const Image& in_;
  const Phase &rows_, &columns_;
  Encoding encoding_;
  Index channels_;
  const Byte* end_;
};

inline void write_patches(Byte* patches, Index stride, const Int8Layer& layer, const Byte* data,
                          Index group, const Phase& rows, const Phase& columns, Range pixels) {
  const auto write = [&](const auto& writer) {
    writer.write(patches, stride, data + group * layer.bank.channels, pixels);
  };
  if (!takes_quads(layer.dot)) {
    write(PatchWriter<false, kVectorBytes / 2>(layer, data, rows, columns));
  } else if (columns.taps * layer.bank.channels <= kVectorBytes / 2) {
    write(PatchWriter<true, kVectorBytes / 2>(layer, data, rows, columns));
  } else {
    write(PatchWriter<true, kVectorBytes>(layer, data, rows, columns));
  }
}

}  // namespace acl
