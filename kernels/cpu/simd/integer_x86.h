// The operations of integer.h, which includes this, for AVX2 and AVX-512.
#pragma once

namespace acl {

#if defined(ACL_ISA_avx512)
#define ACL_X86(name) _mm512_##name
#define ACL_VNNI(name) #name " %2, %1, %0"
using Native = __m512i;
constexpr Ints kQuadOrder = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
#else
#define ACL_X86(name) _mm256_##name
#define ACL_VNNI(name) "%{vex%} " #name " %2, %1, %0"
using Native = __m256i;
#endif

// Older compilers come with assemblers that do not know AVX-VNNI.
#if defined(ACL_ISA_avx512) || __GNUC__ >= 11 || __clang_major__ >= 12
constexpr Dot kDots[] = {kPairs, kQuads, kVnniPairs, kVnniQuads};
#else
constexpr Dot kDots[] = {kPairs, kQuads};
#endif

constexpr Dot kPlainestQuads = kQuads;

// GCC 12 warns about the undefined vectors inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

// The addition is assembly too, or the compiler would regroup it and run out of registers.
template <Dot kDot>
ACL_INLINE Ints dot_add(Ints sum, Ints x, Ints w) {
  if constexpr (kDot == kVnniQuads) {
    asm(ACL_VNNI(vpdpbusd) : "+v"(sum) : "v"(x), "v"(w));
  } else if constexpr (kDot == kVnniPairs) {
    asm(ACL_VNNI(vpdpwssd) : "+v"(sum) : "v"(x), "v"(w));
  } else {
    if (kDot == kQuads) {
      x = Ints(ACL_X86(maddubs_epi16)(Native(x), Native(w))), w = splat<Ints>(0x10001);
    }
    Ints products;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=v"(products) : "v"(x), "v"(w));
  }
  return sum;
}

template <bool kSigned>
ACL_INLINE Ints load_as_ints(const void* source, std::int64_t count) {
  const auto bytes = load_first<Vector<std::uint8_t, kLanes>>(source, count);
#if defined(ACL_ISA_avx512)
  const __m128i low = __m128i(bytes);
#else
  const __m128i low = _mm_cvtsi64_si128(std::int64_t(bytes));
#endif
  return Ints(kSigned ? ACL_X86(cvtepi8_epi32)(low) : ACL_X86(cvtepu8_epi32)(low));
}

ACL_INLINE Shorts as_shorts(Vector<std::uint8_t, kVectorBytes / 2> bytes) {
  return Shorts(ACL_X86(cvtepu8_epi16)(Vector<long long, kVectorBytes / 2>(bytes)));
}

ACL_INLINE Ints round_to_ints(Floats x) { return Ints(ACL_X86(cvtps_epi32)(x)); }

ACL_INLINE Ints doubled_high_half(Ints a, Ints b) {
  using Longs = Vector<std::uint64_t, kVectorBytes>;
  const auto product = [](Longs x, Longs y) ACL_LAMBDA {
    return Longs(ACL_X86(mul_epi32)(Native(x), Native(y))) + (1 << 30);
  };
  const Longs even = product(Longs(a), Longs(b)), odd = product(Longs(a) >> 32, Longs(b) >> 32);
  return Ints((even >> 31 & 0xFFFFFFFF) | ((odd + odd) & 0xFFFFFFFF00000000));
}

ACL_INLINE Bytes narrow(const Ints* values, Shorts offset) {
  const auto half = [&](int i) ACL_LAMBDA {
    const Native packed = ACL_X86(packs_epi32)(Native(values[i]), Native(values[i + 1]));
    return ACL_X86(adds_epi16)(packed, Native(offset));
  };
  const Native mixed = ACL_X86(packus_epi16)(half(0), half(2));
#if defined(ACL_ISA_avx512)
  return Bytes(_mm512_permutexvar_epi32(Native(kQuadOrder), mixed));
#else
  return Bytes(_mm256_permutevar8x32_epi32(mixed, Native(Ints{0, 4, 1, 5, 2, 6, 3, 7})));
#endif
}

ACL_INLINE void interleave(const Bytes* rows, Ints* quads) {
  Native mixed[4];
  ACL_UNROLL
  for (int i = 0; i < 4; ++i) {
#if defined(ACL_ISA_avx512)
    mixed[i] = _mm512_permutexvar_epi32(Native(kQuadOrder), Native(rows[i]));
#else
    mixed[i] = _mm256_permutevar8x32_epi32(Native(rows[i]), Native(Ints{0, 2, 4, 6, 1, 3, 5, 7}));
#endif
  }
  const Native a = ACL_X86(unpacklo_epi8)(mixed[0], mixed[1]),
               b = ACL_X86(unpacklo_epi8)(mixed[2], mixed[3]);
  const Native c = ACL_X86(unpackhi_epi8)(mixed[0], mixed[1]),
               d = ACL_X86(unpackhi_epi8)(mixed[2], mixed[3]);
  quads[0] = Ints(ACL_X86(unpacklo_epi16)(a, b)), quads[1] = Ints(ACL_X86(unpackhi_epi16)(a, b));
  quads[2] = Ints(ACL_X86(unpacklo_epi16)(c, d)), quads[3] = Ints(ACL_X86(unpackhi_epi16)(c, d));
}

ACL_INLINE Bytes look_up(const Bytes* rows, Bytes x) {
  Bytes result = {};
  ACL_UNROLL
  for (int row = 0; row < 16; ++row, x -= 16) {
    const Native lanes = ACL_X86(adds_epu8)(Native(x), Native(splat<Bytes>(0x70)));
    result |= Bytes(ACL_X86(shuffle_epi8)(Native(rows[row]), lanes));
  }
  return result;
}

#pragma GCC diagnostic pop
#undef ACL_VNNI
#undef ACL_X86

}  // namespace acl
