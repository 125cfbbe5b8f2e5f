// The operations of integer.h, which includes this, for AArch64.
#pragma once

#include "kernels/cpu/simd/bytes.h"

namespace acl {

constexpr Dot kDots[] = {kPairs, kSignedQuads};
constexpr Dot kPlainestQuads = kSignedQuads;

// SDOT and its like are written as their encodings, so that the compiler cannot use the extensions
// anywhere else: GCC and clang have no directive in common that would let their assemblers take the
// names. These symbols turn the name of a register into its number.
asm(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
    ".set .Lacl_v\\n, \\n\n"
    ".endr");

template <std::uint32_t kOpcode>
ACL_INLINE Ints accumulate(Ints sum, Ints a, Ints b) {
  asm(".inst %c3 + .Lacl_%0 + (.Lacl_%1 << 5) + (.Lacl_%2 << 16)"
      : "+w"(sum)
      : "w"(a), "w"(b), "i"(kOpcode));
  return sum;
}

template <Dot kDot>
ACL_INLINE Ints dot_add(Ints sum, Ints x, Ints w) {
  if constexpr (kDot == kSignedQuads) {
    return accumulate<0x4E809400>(sum, w, x);
  } else {
    const Shorts a = Shorts(x), b = Shorts(w);
    const Ints pairs =
        vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
    return Ints(Words(sum) + Words(pairs));
  }
}

// The same with x[kLane] in every lane. A tile's rows share the two halves of a pair of weights.
template <Dot kDot, int kLane>
ACL_INLINE Ints dot_add(Ints sum, Ints x, std::integral_constant<int, kLane>, Ints w) {
  if constexpr (kDot == kSignedQuads) {
    return accumulate<0x4F80E000 | (kLane & 1) << 21 | (kLane >> 1) << 11>(sum, w, x);
  } else {
    // Assembly, or the compiler would broadcast the lanes into registers that a tile cannot spare.
    asm("smlal %0.4s, %1.4h, %3.h[%c4]\n\tsmlal %0.4s, %2.4h, %3.h[%c5]"
        : "+&w"(sum)
        : "w"(vmovn_s32(w)), "w"(vshrn_n_s32(w, 16)), "x"(x), "i"(2 * kLane), "i"(2 * kLane + 1));
    return sum;
  }
}

template <bool kSigned>
ACL_INLINE Ints load_as_ints(const void* source, std::int64_t count) {
  using Lane = std::conditional_t<kSigned, std::int8_t, std::uint8_t>;
  return widen_bytes(load_first<Vector<Lane, kLanes>>(source, count));
}

ACL_INLINE Shorts as_shorts(Vector<std::uint8_t, kVectorBytes / 2> bytes) {
  return Shorts(vmovl_u8(bytes));
}

ACL_INLINE Ints round_to_ints(Floats x) { return vcvtnq_s32_f32(x); }

ACL_INLINE Ints doubled_high_half(Ints a, Ints b) { return vqrdmulhq_s32(a, b); }

ACL_INLINE Bytes narrow(const Ints* values, Shorts offset) {
  const auto half = [&](int i) ACL_LAMBDA {
    return vqaddq_s16(vqmovn_high_s32(vqmovn_s32(values[i]), values[i + 1]), offset);
  };
  return vqmovun_high_s16(vqmovun_s16(half(0)), half(2));
}

ACL_INLINE void interleave(const Bytes* rows, Ints* quads) {
  const Shorts a = Shorts(vzip1q_u8(rows[0], rows[1])), b = Shorts(vzip1q_u8(rows[2], rows[3]));
  const Shorts c = Shorts(vzip2q_u8(rows[0], rows[1])), d = Shorts(vzip2q_u8(rows[2], rows[3]));
  quads[0] = Ints(vzip1q_s16(a, b)), quads[1] = Ints(vzip2q_s16(a, b));
  quads[2] = Ints(vzip1q_s16(c, d)), quads[3] = Ints(vzip2q_s16(c, d));
}

ACL_INLINE Bytes look_up(const Bytes* rows, Bytes x) {
  const auto quarter = [&](int i) ACL_LAMBDA {
    return uint8x16x4_t{{rows[4 * i], rows[4 * i + 1], rows[4 * i + 2], rows[4 * i + 3]}};
  };
  Bytes result = vqtbl4q_u8(quarter(0), x);
  ACL_UNROLL
  for (int i = 1; i < 4; ++i) result = vqtbx4q_u8(result, quarter(i), x ^ std::uint8_t(64 * i));
  return result;
}

}  // namespace acl
