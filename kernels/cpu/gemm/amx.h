// Intel's AMX, and a plain C++ model of the instructions that we use, for testing without it.
//
// There are eight *tile registers*. Here each always has kTileSide rows of one vector. A product
// adds, to element (m, n) of one, the dot products of word k of the left's row m with word n of the
// right's row k.
#pragma once

#include "kernels/cpu/gemm/steps.h"

// Older compilers come with assemblers that do not know AMX; see also lowering/cpu/features.cc.
#if defined(ACL_ISA_avx512) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define ACL_HAS_AMX 1
#endif

namespace acl {

// What LDTILECFG reads. Palette 0 releases the registers.
struct alignas(64) TileConfiguration {
  std::uint8_t palette, start_row, reserved[14];
  std::uint16_t row_bytes[16];
  std::uint8_t rows[16];
};

constexpr TileConfiguration kWholeTiles = [] {
  TileConfiguration whole = {};
  whole.palette = 1;
  for (int tile = 0; tile < 8; ++tile)
    whole.row_bytes[tile] = kVectorBytes, whole.rows[tile] = kTileSide;
  return whole;
}();

#if defined(ACL_HAS_AMX)
struct Amx {
  template <int kTile>
  ACL_INLINE void clear() {
    asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
  }

  template <int kTile>
  ACL_INLINE void load_tile(const void* first, Index stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2"
                 :
                 : "r"(first), "r"(stride), "i"(kTile)
                 : "memory");
  }

  // Adjacent rows that will not be read again soon, and so should not evict what will.
  template <int kTile>
  ACL_INLINE void stream_tile(const void* first) {
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2"
                 :
                 : "r"(first), "r"(Index(kVectorBytes)), "i"(kTile)
                 : "memory");
  }

  template <int kTile>
  ACL_INLINE void store_tile(void* first, Index stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)"
                 :
                 : "r"(first), "r"(stride), "i"(kTile)
                 : "memory");
  }

  template <StepKind kKind, int kSums, int kLeft, int kRight>
  ACL_INLINE void multiply() {
    if constexpr (kKind == kBfloat16Steps) {
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0"
                   :
                   : "i"(kSums), "i"(kLeft), "i"(kRight));
    } else {
      asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
    }
  }
};
#endif

class ModelOfAmx {
 public:
  template <int kTile>
  void clear() {
    std::memset(tiles_[kTile], 0, sizeof tiles_[kTile]);
  }

  template <int kTile>
  void load_tile(const void* first, Index stride) {
    for (int row = 0; row < kWholeTiles.rows[kTile]; ++row) {
      std::memcpy(tiles_[kTile][row], static_cast<const Byte*>(first) + row * stride,
                  kWholeTiles.row_bytes[kTile]);
    }
  }

  template <int kTile>
  void stream_tile(const void* first) {
    load_tile<kTile>(first, kVectorBytes);
  }

  template <int kTile>
  void store_tile(void* first, Index stride) {
    for (int row = 0; row < kWholeTiles.rows[kTile]; ++row) {
      std::memcpy(static_cast<Byte*>(first) + row * stride, tiles_[kTile][row],
                  kWholeTiles.row_bytes[kTile]);
    }
  }

  template <StepKind kKind, int kSums, int kLeft, int kRight>
  void multiply() {
    static_assert(kSums != kLeft && kSums != kRight && kLeft != kRight, "the processor faults");
    add_product(kKind, tiles_[kSums], tiles_[kLeft], tiles_[kRight]);
  }

 private:
  using Tile = Word[kTileSide][kTileSide];

  __attribute__((noinline)) static void add_product(StepKind kind, Tile& sums, const Tile& left,
                                                    const Tile& right) {
    const auto dot = kind == kBfloat16Steps ? add_pair : add_quad;
    for (int m = 0; m < kTileSide; ++m) {
      for (int k = 0; k < kTileSide; ++k) {
        for (int n = 0; n < kTileSide; ++n) sums[m][n] = dot(sums[m][n], left[m][k], right[k][n]);
      }
    }
  }

  static Word add_pair(Word sum, Word x, Word w) {
    const auto real = [](Word bits) { return load<float>(&bits); };
    const float total =
        real(sum) + real(x << 16) * real(w << 16) + real(x >> 16 << 16) * real(w >> 16 << 16);
    return load<Word>(&total);
  }

  static Word add_quad(Word sum, Word x, Word w) {
    for (int i = 0; i < 32; i += 8) sum += std::uint8_t(x >> i) * std::int8_t(w >> i);
    return sum;
  }

  Tile tiles_[8];
};

}  // namespace acl
