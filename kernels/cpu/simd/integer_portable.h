// The operations of integer.h, which includes this, with no intrinsics.
#pragma once

#include <algorithm>

namespace acl {

constexpr Dot kDots[] = {kPairs};
constexpr Dot kPlainestQuads = kPairs;  // no plan asks for quads

template <Dot kDot>
ACL_INLINE Ints dot_add(Ints sum, Ints x, Ints w) {
  const auto low = [](Ints v) ACL_LAMBDA { return Ints(Words(v) << 16) >> 16; };
  return Ints(Words(sum) + Words(low(x) * low(w)) + Words((x >> 16) * (w >> 16)));
}

template <bool kSigned>
ACL_INLINE Ints load_as_ints(const void* source, std::int64_t count) {
  using Lane = std::conditional_t<kSigned, std::int8_t, std::uint8_t>;
  return __builtin_convertvector(load_first<Vector<Lane, kLanes>>(source, count), Ints);
}

ACL_INLINE Shorts as_shorts(Vector<std::uint8_t, kVectorBytes / 2> bytes) {
  return __builtin_convertvector(bytes, Shorts);
}

ACL_INLINE Ints round_to_ints(Floats x) {
  const Floats lowest = splat<Floats>(-(1 << 22)), shifter = splat<Floats>(3 << 22);
  return Ints((x < lowest ? lowest : x) + shifter) - Ints(shifter);
}

ACL_INLINE Ints doubled_high_half(Ints a, Ints b) {
  for (int i = 0; i < kLanes; ++i) a[i] = (std::int64_t(a[i]) * b[i] + (1 << 30)) >> 31;
  return a;
}

ACL_INLINE Bytes narrow(const Ints* values, Shorts offset) {
  Bytes result;
  for (int i = 0; i < kVectorBytes; ++i) {
    result[i] =
        std::clamp<int>(values[i / kLanes][i % kLanes], -offset[0], 255 - offset[0]) + offset[0];
  }
  return result;
}

ACL_INLINE void interleave(const Bytes* rows, Ints* quads) {
  for (int i = 0; i < kVectorBytes; ++i) {
    quads[i / kLanes][i % kLanes] =
        rows[0][i] | rows[1][i] << 8 | rows[2][i] << 16 | std::uint32_t(rows[3][i]) << 24;
  }
}

ACL_INLINE Bytes look_up(const Bytes* rows, Bytes x) {
  for (int i = 0; i < kVectorBytes; ++i) x[i] = rows[x[i] >> 4][x[i] & 15];
  return x;
}

}  // namespace acl
