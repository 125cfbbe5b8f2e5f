// AArch64's Advanced SIMD, as every Armv8-A processor has it.
#pragma once

#include <arm_neon.h>

#include "kernels/cpu/simd/types.h"

namespace acl {

constexpr int kVectorBytes = 16;
constexpr int kVectorRegisters = 32;
using Floats = Vector<float, kVectorBytes>;

ACL_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

// a[kLane] * b + c. As assembly it stays in place, which a tile that fills the registers needs.
template <int kLane>
ACL_INLINE Floats multiply_add(Floats a, std::integral_constant<int, kLane>, Floats b, Floats c) {
  asm("fmla %0.4s, %1.4s, %2.s[%c3]" : "+w"(c) : "w"(b), "w"(a), "i"(kLane));
  return c;
}

// Arm's maximum and minimum keep a NaN by themselves.
ACL_INLINE Floats max_keeping_nan(Floats a, Floats b) { return vmaxq_f32(a, b); }

ACL_INLINE Floats clamp_keeping_nan(Floats x, Floats low, Floats high) {
  return vminq_f32(vmaxq_f32(x, low), high);
}

// Bit i is set if a[i] > b[i].
ACL_INLINE unsigned greater_lanes(Floats a, Floats b) {
  return vaddvq_u32(vcgtq_f32(a, b) & uint32x4_t{1, 2, 4, 8});
}

// Partial vectors move in pieces of 8, 4, 2 and 1 bytes. A call to memcpy would make the loop
// around it save every vector register.
template <class V>
ACL_INLINE V load_bytes(const void* source, int bytes) {
  constexpr int kLaneBytes = sizeof(LaneOf<V>);
  const char* from = static_cast<const char*>(source);
  const bool has_half = sizeof(V) > 8 && bytes & 8;
  const char* rest = from + 8 * has_half;
  std::uint64_t tail = 0;
  if (kLaneBytes == 1 && bytes & 1) tail = load<std::uint8_t>(rest + (bytes & 6));
  if (kLaneBytes <= 2 && bytes & 2) tail = tail << 16 | load<std::uint16_t>(rest + (bytes & 4));
  if (sizeof(V) > 4 && bytes & 4) tail = tail << 32 | load<std::uint32_t>(rest);
  if constexpr (sizeof(V) > 8) {
    return V(has_half ? uint64x2_t{load<std::uint64_t>(from), tail} : uint64x2_t{tail, 0});
  } else {
    return load<V>(&tail);
  }
}

template <class V>
ACL_INLINE void store_bytes(void* target, V value, int bytes) {
  constexpr int kLaneBytes = sizeof(LaneOf<V>);
  char* to = static_cast<char*>(target);
  std::uint64_t tail = 0;
  if constexpr (sizeof(V) > 8) {
    tail = uint64x2_t(value)[0];
    if (bytes & 8) store(to, tail), to += 8, tail = uint64x2_t(value)[1];
  } else {
    store(&tail, value);
  }
  if (sizeof(V) > 4 && bytes & 4) store(to, std::uint32_t(tail)), to += 4, tail >>= 32;
  if (kLaneBytes <= 2 && bytes & 2) store(to, std::uint16_t(tail)), to += 2, tail >>= 16;
  if (kLaneBytes == 1 && bytes & 1) store(to, std::uint8_t(tail));
}

// source[lanes[i]] in each lane i, or kept[i] if that is negative.
ACL_INLINE Vector<std::int8_t, 16> take_lanes(Vector<std::int8_t, 16> kept,
                                              Vector<std::int8_t, 16> source,
                                              Vector<std::int8_t, 16> lanes) {
  return vqtbx1q_s8(kept, source, uint8x16_t(lanes));
}

}  // namespace acl
