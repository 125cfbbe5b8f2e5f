// The operations on narrow integers that quantized kernels need and the compiler cannot find. Each
// instruction set defines them in a header of its own, and all give the same bits.
#pragma once

#include <iterator>

#include "kernels/cpu/simd/vector.h"

namespace acl {

using Bytes = Vector<std::uint8_t, kVectorBytes>;
using Shorts = Vector<std::int16_t, kVectorBytes>;
using Words = Vector<std::uint32_t, kVectorBytes>;  // for sums that are meant to wrap

// The ways to add a short dot product to each int32 lane; backends/cpu/quantized/weights.py
// chooses. A pair is two int16 values. A quad is four bytes: signed weights, and inputs that are
// unsigned on x86 and signed on Arm. With kQuads, two neighbouring products must fit int16
// together.
enum Dot : std::int64_t { kPairs, kQuads, kVnniPairs, kVnniQuads, kSignedQuads };

constexpr bool takes_quads(Dot dot) {
  return dot == kQuads || dot == kVnniQuads || dot == kSignedQuads;
}

// An instruction set lists the ones that it has in kDots. Its kPlainestQuads runs on every
// processor that can multiply quads at all.
template <Dot kDot>
ACL_INLINE Ints dot_add(Ints sum, Ints x, Ints w);

// `count` bytes, each in a lane of its own.
template <bool kSigned = false>
ACL_INLINE Ints load_as_ints(const void* source, std::int64_t count);

ACL_INLINE Shorts as_shorts(Vector<std::uint8_t, kVectorBytes / 2> bytes);

// Ties go to even. The values must be below 2^22; any below -2^22 give that or less.
ACL_INLINE Ints round_to_ints(Floats x);

// (a * b + 2^30) >> 31, where b is not negative.
ACL_INLINE Ints doubled_high_half(Ints a, Ints b);

// The lanes of four vectors plus `offset`, in order, clipped to [0, 255].
ACL_INLINE Bytes narrow(const Ints* values, Shorts offset);

// Lane i of the four `quads`, taken in order, gets byte i of each of the four `rows`.
ACL_INLINE void interleave(const Bytes* rows, Ints* quads);

// table[x] in each lane, where each of the 16 `rows` of the table is repeated to fill a vector.
ACL_INLINE Bytes look_up(const Bytes* rows, Bytes x);

}  // namespace acl

#if defined(ACL_ISA_avx512) || defined(ACL_ISA_avx2)
#include "kernels/cpu/simd/integer_x86.h"
#elif defined(ACL_ISA_neon)
#include "kernels/cpu/simd/integer_neon.h"
#else
#include "kernels/cpu/simd/integer_portable.h"
#endif

namespace acl {

// The rows for `look_up`, from a table of 256 bytes.
inline void spread_table(Bytes* rows, const std::uint8_t* table) {
  for (int i = 0; i < 16 * kVectorBytes; i += 16)
    std::memcpy(reinterpret_cast<std::uint8_t*>(rows) + i, table + i / kVectorBytes * 16, 16);
}

// Calls body with `dot`, which is one of kDots, as a compile-time constant.
template <int kIndex = std::size(kDots) - 1, class Body>
ACL_INLINE void with_dot(Dot dot, const Body& body) {
  if constexpr (kIndex > 0) {
    if (dot != kDots[kIndex]) return with_dot<kIndex - 1>(dot, body);
  }
  body(std::integral_constant<Dot, kDots[kIndex]>());
}

}  // namespace acl
