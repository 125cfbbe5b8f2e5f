// The compiler's own vector types. Arithmetic, comparisons and `mask ? a : b` work on them
// directly.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#define ACL_INLINE __attribute__((always_inline)) inline
#define ACL_LAMBDA __attribute__((always_inline))
#define ACL_UNROLL _Pragma("GCC unroll 64")

namespace acl {

template <class T, int kBytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kBytes)));
};

template <class T, int kBytes>
using Vector = typename VectorOf<T, kBytes>::Type;

template <class V>
using LaneOf = std::decay_t<decltype(std::declval<V>()[0])>;

template <class V>
constexpr int kLanesOf = sizeof(V) / sizeof(LaneOf<V>);

#if defined(ACL_ISA_neon)
// GCC takes a memcpy of sixteen bytes for an integer, and may pass it through general registers.
template <class V>
struct __attribute__((packed, may_alias)) Unaligned {
  V value;
};

template <class V>
ACL_INLINE V load(const void* source) {
  return static_cast<const Unaligned<V>*>(source)->value;
}

template <class V>
ACL_INLINE void store(void* target, V value) {
  static_cast<Unaligned<V>*>(target)->value = value;
}
#else
template <class V>
ACL_INLINE V load(const void* source) {
  V value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class V>
ACL_INLINE void store(void* target, V value) {
  std::memcpy(target, &value, sizeof value);
}
#endif

template <class V>
ACL_INLINE V splat(LaneOf<V> value) {
  return value - V{};
}

// Partial vectors through memory, for instruction sets with no masks.
template <class V>
ACL_INLINE V load_by_copy(const void* source, int bytes) {
  V value = {};
  std::memcpy(&value, source, bytes);
  return value;
}

}  // namespace acl
