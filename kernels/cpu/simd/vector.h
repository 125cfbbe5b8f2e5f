// The thin vector layer that kernels are written over. An instruction set's header supplies the
// width and the few operations that need intrinsics; everything here is built from those.
#pragma once

#if defined(ACL_ISA_avx512)
#include "kernels/cpu/simd/avx512.h"
#elif defined(ACL_ISA_avx2)
#include "kernels/cpu/simd/avx2.h"
#elif defined(ACL_ISA_neon)
#include "kernels/cpu/simd/neon.h"
#else
#include "kernels/cpu/simd/portable.h"
#endif

namespace acl {

constexpr int kLanes = kLanesOf<Floats>;
using Ints = Vector<std::int32_t, kVectorBytes>;

// Whether a multiplication can take one operand from any lane of a register. One load then serves
// kLanes steps of a matrix product, where other processors broadcast from memory at each.
#if defined(ACL_ISA_neon)
constexpr bool kMultipliesByLane = true;
#else
constexpr bool kMultipliesByLane = false;
#endif

// sum += a * b, in a tile that fills the registers. Left to itself with sixteen of them, GCC moves
// the sums from one to another, and spills some.
ACL_INLINE void add_product(Floats& sum, Floats a, Floats b) {
#if defined(ACL_ISA_avx2)
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#else
  sum = multiply_add(a, b, sum);
#endif
}

// Calls body with the number of each lane as a compile-time constant.
template <int kLane = 0, class Body>
ACL_INLINE void for_each_lane(const Body& body) {
  body(std::integral_constant<int, kLane>());
  if constexpr (kLane + 1 < kLanes) for_each_lane<kLane + 1>(body);
}

// The first `count` lanes, and zeros. Nothing past them is touched: XLA owns the buffers.
template <class V>
ACL_INLINE V load_first(const void* source, std::int64_t count) {
  return count >= kLanesOf<V> ? load<V>(source) : load_bytes<V>(source, count * sizeof(LaneOf<V>));
}

template <class V>
ACL_INLINE void store_first(void* target, V value, std::int64_t count) {
  if (count >= kLanesOf<V>) {
    store(target, value);
  } else {
    store_bytes(target, value, count * sizeof(LaneOf<V>));
  }
}

// Calls body(first, lanes) for each vector of `count` floats. For whole vectors `lanes` is a
// constant, so their loop is compiled without masks.
template <class Body>
ACL_INLINE void for_each_vector(std::int64_t count, const Body& body) {
  std::int64_t first = 0;
  for (; first + kLanes <= count; first += kLanes) body(first, kLanes);
  if (first < count) body(first, (count - first) % kLanes);
}

// The larger of each pair, where NaN is larger than everything. Also takes scalars.
template <class V>
ACL_INLINE V max_keeping_nan(V a, V b) {
  const V larger = b > a ? b : a;
  return b != b ? b : larger;
}

// In this order, a NaN passes through.
template <class V>
ACL_INLINE V clamp_keeping_nan(V x, V low, V high) {
  const V raised = low > x ? low : x;
  return high < raised ? high : raised;
}

template <class... Coefficients>
ACL_INLINE Floats polynomial(Floats x, float constant, Coefficients... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat<Floats>(constant);
  } else {
    return multiply_add(polynomial(x, higher...), x, splat<Floats>(constant));
  }
}

// The Taylor series, for x within ln(2) / 2 of zero.
ACL_INLINE Floats exp_near_zero(Floats x) {
  return polynomial(x, 1, 1, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f);
}

// exp(x) for x <= 0: a power of two times the exponential of what remains.
ACL_INLINE Floats exp_of_negative(Floats x) {
  constexpr float kRounder = 0x1.8p23f;
  const Floats shifted = multiply_add(x, splat<Floats>(1.44269504f), splat<Floats>(kRounder + 127));
  const Floats n = shifted - (kRounder + 127);
  Floats r = multiply_add(n, splat<Floats>(-0.693145752f), x);
  r = multiply_add(n, splat<Floats>(-1.42860677e-6f), r);
  const Floats series = exp_near_zero(r);
  const Floats power = Floats(Vector<std::uint32_t, kVectorBytes>(shifted) << 23);
  constexpr float kLogOfSmallestNormal = -87.33654f;
  return x < kLogOfSmallestNormal ? Floats{} : series * power;
}

constexpr int exchanged_lane(int lane, int lanes, int block, bool second) {
  return (lane & block ? lanes + lane - block : lane) + (second ? block : 0);
}

// One row of the pair (a, b) after the blocks of kBlock lanes off their diagonal change places.
template <int kBlock, bool kSecond, class V, std::size_t... kLane>
ACL_INLINE V exchange_blocks(V a, V b, std::index_sequence<kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, exchanged_lane(kLane, kLanesOf<V>, kBlock, kSecond)...);
#else
  using Mask = decltype(a < b);
  return __builtin_shuffle(a, b, Mask{exchanged_lane(kLane, kLanesOf<V>, kBlock, kSecond)...});
#endif
}

constexpr auto kAdd = [](Floats a, Floats b) { return a + b; };

// Leaves in lane i of rows[0] the merged lanes of row i, for the first kCount rows.
template <int kCount, int kBlock = kLanes / 2, class Merge>
ACL_INLINE void fold(Floats* rows, const Merge& merge) {
  constexpr auto kAll = std::make_index_sequence<kLanes>();
  constexpr int kLeft = kCount < kBlock ? kCount : kBlock;
  ACL_UNROLL
  for (int i = 0; i < kLeft; ++i) {
    const Floats a = rows[i], b = i + kBlock < kCount ? rows[i + kBlock] : Floats{};
    rows[i] = merge(exchange_blocks<kBlock, false>(a, b, kAll),
                    exchange_blocks<kBlock, true>(a, b, kAll));
  }
  if constexpr (kBlock > 1) fold<kLeft, kBlock / 2>(rows, merge);
}

// Transposes a square block held in registers.
template <class V, int kBlock = kLanesOf<V> / 2>
ACL_INLINE void transpose(V* rows) {
  constexpr auto kAll = std::make_index_sequence<kLanesOf<V>>();
  ACL_UNROLL
  for (int i = 0; i < kLanesOf<V>; ++i) {
    if (i & kBlock) continue;
    const V a = rows[i], b = rows[i + kBlock];
    rows[i] = exchange_blocks<kBlock, false>(a, b, kAll);
    rows[i + kBlock] = exchange_blocks<kBlock, true>(a, b, kAll);
  }
  if constexpr (kBlock > 1) transpose<V, kBlock / 2>(rows);
}

}  // namespace acl
