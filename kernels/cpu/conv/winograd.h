// Winograd's F(m, 3) along one axis: m outputs of a three-tap filter from m + 2 products. The
// input and the weights are each evaluated at some points, multiplied, and interpolated back.
#pragma once

#include "kernels/cpu/base/kernel.h"
#include "kernels/cpu/simd/vector.h"

namespace acl {

// The first pixel of a tile.
struct Corner {
  Index image, y, x;
};

// The output, cut into square tiles that are numbered along the rows.
template <int kOutputs>
struct TileGrid {
  Index images, down, across;

  explicit TileGrid(const Image& output)
      : images(output.n),
        down(ceil_div(output.h, kOutputs)),
        across(ceil_div(output.w, kOutputs)) {}

  Index size() const { return images * down * across; }

  Corner corner(Index tile) const {
    const Index row = tile / across, x = tile % across;
    return {row / down, row % down * kOutputs, x * kOutputs};
  }
};

ACL_INLINE Floats scaled_add(float factor, Floats a, Floats b) {
  return multiply_add(splat<Floats>(factor), a, b);
}

template <int kOutputs>
struct Winograd;

// F(2) at 0, 1, -1 and infinity only adds and subtracts, so it serves integers too.
template <class Input, class Sum>
struct TwoOutputs {
  ACL_INLINE static void input(const Input* d, Input* v) {
    v[0] = d[0] - d[2], v[1] = d[1] + d[2], v[2] = d[2] - d[1], v[3] = d[3] - d[1];
  }

  ACL_INLINE static void output(const Sum* m, Sum* y) {
    y[0] = m[0] + m[1] + m[2], y[1] = m[1] - m[2] + m[3];
  }
};

template <>
struct Winograd<2> : TwoOutputs<Floats, Floats> {
  ACL_INLINE static void weights(const Floats* g, Floats* u) {
    const Floats even = g[0] + g[2];
    u[0] = g[0], u[1] = (even + g[1]) * 0.5f, u[2] = (even - g[1]) * 0.5f, u[3] = g[2];
  }

  // The inverse of `weights`.
  ACL_INLINE static void taps(const Floats* u, Floats* g) {
    g[0] = u[0], g[1] = u[1] - u[2], g[2] = u[3];
  }
};

// At 0, a, -a, b, -b and infinity, with a = sqrt(1 / 2) and b = sqrt(2). These lose a third as
// much precision as the usual 1 and 2.
template <>
struct Winograd<4> {
  static constexpr float kA = 0.70710678f, kB = 1.41421356f;

  ACL_INLINE static void input(const Floats* d, Floats* v) {
    const Floats even_a = scaled_add(-2, d[2], d[4]), odd_a = scaled_add(-2, d[1], d[3]);
    const Floats even_b = scaled_add(-0.5f, d[2], d[4]), odd_b = scaled_add(-0.5f, d[1], d[3]);
    v[0] = scaled_add(-2.5f, d[2], d[0] + d[4]);
    v[1] = scaled_add(kA, odd_a, even_a), v[2] = scaled_add(-kA, odd_a, even_a);
    v[3] = scaled_add(kB, odd_b, even_b), v[4] = scaled_add(-kB, odd_b, even_b);
    v[5] = scaled_add(-2.5f, d[3], d[1] + d[5]);
  }

  ACL_INLINE static void weights(const Floats* g, Floats* u) {
    const Floats even_a = scaled_add(0.5f, g[2], g[0]), even_b = scaled_add(2, g[2], g[0]);
    u[0] = g[0], u[5] = g[2];
    u[1] = scaled_add(kA, g[1], even_a) * (-2 / 3.f),
    u[2] = scaled_add(-kA, g[1], even_a) * (-2 / 3.f);
    u[3] = scaled_add(kB, g[1], even_b) * (1 / 6.f),
    u[4] = scaled_add(-kB, g[1], even_b) * (1 / 6.f);
  }

  ACL_INLINE static void taps(const Floats* u, Floats* g) {
    g[0] = u[0], g[1] = (u[3] - u[4]) * (3 / kB), g[2] = u[5];
  }

  ACL_INLINE static void output(const Floats* m, Floats* y) {
    const Floats even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4],
                 odd_b = m[3] - m[4];
    y[0] = m[0] + even_a + even_b;
    y[1] = scaled_add(kA, odd_a, kB * odd_b);
    y[2] = scaled_add(0.5f, even_a, even_b + even_b);
    y[3] = scaled_add(0.5f * kA, odd_a, scaled_add(2 * kB, odd_b, m[5]));
  }
};

// Applies `transform` down the columns and then along the rows of a square of vectors. With kRows,
// it makes only that many rows at a time, which needs fewer registers but reads the square again.
template <int kIn, int kOut, auto kTransform, int kRows = kOut, int kFirst = 0, class Get,
          class Put>
ACL_INLINE void transform_square(const Get& get, const Put& put) {
  using V = decltype(get(0, 0));
  V half[kRows][kIn];
  ACL_UNROLL
  for (int x = 0; x < kIn; ++x) {
    V from[kIn], to[kOut];
    ACL_UNROLL
    for (int y = 0; y < kIn; ++y) from[y] = get(y, x);
    kTransform(from, to);
    ACL_UNROLL
    for (int y = 0; y < kRows; ++y) half[y][x] = to[kFirst + y];
  }
  ACL_UNROLL
  for (int y = 0; y < kRows; ++y) {
    V to[kOut];
    kTransform(half[y], to);
    ACL_UNROLL
    for (int x = 0; x < kOut; ++x) put(kFirst + y, x, to[x]);
  }
  if constexpr (kFirst + kRows < kOut)
    transform_square<kIn, kOut, kTransform, kRows, kFirst + kRows>(get, put);
}

}  // namespace acl
