#include "kernels/cpu/gemm/steps.h"

#include "kernels/cpu/gemm/amx.h"

namespace acl {
namespace {

constexpr Index kSumStride = kSumVectors * kVectorBytes;

ACL_INLINE void fetch(std::uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// Tiles 0 to 3 hold sums, 4 and 5 the left factor, and 6 and 7 the right.
template <class Unit, StepKind kKind, int kDown, int kAcross>
void multiply_tiles(const StepProduct& product, Index vector, Upcoming& upcoming) {
  Unit unit;
  const auto for_each_sum = [&](const auto& body) ACL_LAMBDA {
    Byte* first = static_cast<Byte*>(product.sums) + vector * kVectorBytes;
    Byte* lower = first + (kDown - 1) * kTileSide * kSumStride;
    body(std::integral_constant<int, 0>(), first);
    if constexpr (kAcross == 2) body(std::integral_constant<int, 1>(), first + kVectorBytes);
    if constexpr (kDown == 2) body(std::integral_constant<int, 2>(), lower);
    if constexpr (kDown * kAcross == 4)
      body(std::integral_constant<int, 3>(), lower + kVectorBytes);
  };
  for_each_sum([&](auto tile, Byte* sums) ACL_LAMBDA {
    if (!product.adds_to_sums) return unit.template clear<decltype(tile)::value>();
    unit.template load_tile<decltype(tile)::value>(sums, kSumStride);
  });
  const Index left_stride = product.left_stride, panel_stride = product.vectors * kVectorBytes;
  const Index fetched = upcoming.step * kTileSide / ceil_div(product.vectors, 2);
  std::uintptr_t next = upcoming.next;
  for (Index step = 0, steps = product.steps; step < steps; step += kTileSide, next += fetched) {
    const Byte* left = static_cast<const Byte*>(product.left) + step * sizeof(Word);
    const Word* panel = product.panel + (step * product.vectors + vector) * kLanes;
    unit.template load_tile<4>(left, left_stride);
    unit.template load_tile<6>(panel, panel_stride);
    unit.template multiply<kKind, 0, 4, 6>();
    if constexpr (kAcross == 2) {
      unit.template load_tile<7>(panel + kLanes, panel_stride);
      unit.template multiply<kKind, 1, 4, 7>();
    }
    if constexpr (kDown == 2) {
      unit.template load_tile<5>(left + kTileSide * left_stride, left_stride);
      unit.template multiply<kKind, 2, 5, 6>();
      if constexpr (kAcross == 2) unit.template multiply<kKind, 3, 5, 7>();
    }
    for (Index line = 0; line < fetched; line += 64) fetch(next + line);
  }
  upcoming.next = next;
  for_each_sum([&](auto tile, Byte* sums) ACL_LAMBDA {
    unit.template store_tile<decltype(tile)::value>(sums, kSumStride);
  });
}

template <class Unit>
void run_tiles(StepKind kind, const StepProduct& product, Upcoming& upcoming) {
  for (Index vector = 0; vector < product.vectors; vector += 2) {
    with_constant<1, 2>(ceil_div(product.rows, kTileSide), [&](auto down) {
      with_constant<1, 2>(std::min<Index>(2, product.vectors - vector), [&](auto across) {
        constexpr int kDown = decltype(down)::value, kAcross = decltype(across)::value;
        (kind == kByteSteps
             ? multiply_tiles<Unit, kByteSteps, kDown, kAcross>
             : multiply_tiles<Unit, kBfloat16Steps, kDown, kAcross>)(product, vector, upcoming);
      });
    });
  }
}

#if defined(ACL_HAS_AMX)
// AVX-512 BF16.
template <int kRows, int kVectors>
__attribute__((noinline)) void multiply_dots(const StepProduct& product, Upcoming& upcoming) {
  Floats sums[kRows][kVectors] = {};
  const Byte* rows[kRows];
  ACL_UNROLL
  for (int r = 0; r < kRows; ++r)
    rows[r] = static_cast<const Byte*>(product.left) + r * product.left_stride;
  const Word* panel = product.panel;
  const Index fetched = upcoming.step;
  std::uintptr_t next = upcoming.next;
  _Pragma("GCC unroll 1") for (Index k = 0, end = 4 * product.steps; k < end; k += 4) {
    fetch(next);
    Words weights[kVectors];
    ACL_UNROLL
    for (int v = 0; v < kVectors; ++v) weights[v] = load<Words>(panel + v * kLanes);
    ACL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Words x = splat<Words>(load<Word>(rows[r] + k));
      ACL_UNROLL
      for (int v = 0; v < kVectors; ++v)
        asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sums[r][v]) : "v"(x), "v"(weights[v]));
    }
    next += fetched, panel += kVectors * kLanes;
  }
  upcoming.next = next;
  Floats* results = static_cast<Floats*>(product.sums);
  const bool adds = product.adds_to_sums;
  ACL_UNROLL
  for (int r = 0; r < kRows; ++r, results += kSumVectors) {
    ACL_UNROLL
    for (int v = 0; v < kVectors; ++v) results[v] = adds ? sums[r][v] + results[v] : sums[r][v];
  }
}

void run_vectors(StepKind kind, const StepProduct& product, Upcoming& upcoming) {
  ACL_ASSERT(kind == kBfloat16Steps);
  with_constant<1, kSumVectors>(product.vectors, [&](auto vectors) {
    with_constant<1, kRegisterRows>(product.rows, [&](auto rows) {
      multiply_dots<decltype(rows)::value, decltype(vectors)::value>(product, upcoming);
    });
  });
}
#elif defined(ACL_ISA_neon)
constexpr std::uint32_t kBfmmla = 0x6E40EC00, kSmmla = 0x4E80A400;

// Those multiply two rows by two columns over two steps, and hold the 2x2 sums row by row.
template <std::uint32_t kOpcode, int kPairs, int kVectors>
__attribute__((noinline)) void multiply_matrices(const StepProduct& product, Upcoming& upcoming) {
  const auto lows = [](Ints a, Ints b) { return vcombine_s32(vget_low_s32(a), vget_low_s32(b)); };
  const auto highs = [](Ints a, Ints b) {
    return vcombine_s32(vget_high_s32(a), vget_high_s32(b));
  };
  Ints* results = static_cast<Ints*>(product.sums);
  Ints sums[kPairs][kVectors][2] = {};
  const auto for_each_sum = [&](const auto& body) ACL_LAMBDA {
    ACL_UNROLL
    for (int p = 0; p < kPairs; ++p) {
      ACL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        body(sums[p][v], results[2 * p * kSumVectors + v], results[(2 * p + 1) * kSumVectors + v]);
      }
    }
  };
  if (product.adds_to_sums) {
    for_each_sum([&](Ints* sum, Ints& upper, Ints& lower)
                     ACL_LAMBDA { sum[0] = lows(upper, lower), sum[1] = highs(upper, lower); });
  }
  const Byte* left = static_cast<const Byte*>(product.left);
  const Word* panel = product.panel;
  const Index stride = product.left_stride, fetched = 2 * upcoming.step;
  std::uintptr_t next = upcoming.next;
  for (Index steps = product.steps; steps > 0; steps -= 2, left += 8) {
    fetch(next);
    Ints rows[kPairs];
    ACL_UNROLL
    for (int p = 0; p < kPairs; ++p) {
      rows[p] = vcombine_s32(load<int32x2_t>(left + 2 * p * stride),
                             load<int32x2_t>(left + (2 * p + 1) * stride));
    }
    ACL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Ints first = load<Ints>(panel + v * kLanes);
      const Ints second = load<Ints>(panel + (kVectors + v) * kLanes);
      const Ints columns[2] = {vzip1q_s32(first, second), vzip2q_s32(first, second)};
      ACL_UNROLL
      for (int i = 0; i < 2 * kPairs; ++i) {
        Ints& sum = sums[i / 2][v][i % 2];
        sum = accumulate<kOpcode>(sum, rows[i / 2], columns[i % 2]);
      }
    }
    next += fetched, panel += 2 * kVectors * kLanes;
  }
  upcoming.next = next;
  for_each_sum([&](Ints* sum, Ints& upper, Ints& lower)
                   ACL_LAMBDA { upper = lows(sum[0], sum[1]), lower = highs(sum[0], sum[1]); });
}

void run_vectors(StepKind kind, const StepProduct& product, Upcoming& upcoming) {
  with_constant<1, kSumVectors>(product.vectors, [&](auto vectors) {
    with_constant<1, kRegisterRows / 2>(ceil_div(product.rows, 2), [&](auto pairs) {
      constexpr int kPairs = decltype(pairs)::value, kVectors = decltype(vectors)::value;
      (kind == kByteSteps ? multiply_matrices<kSmmla, kPairs, kVectors>
                          : multiply_matrices<kBfmmla, kPairs, kVectors>)(product, upcoming);
    });
  });
}
#else
void run_vectors(StepKind, const StepProduct&, Upcoming&) {
  report_broken_contract("a matrix unit that it was built for", __FILE__, __LINE__);
}
#endif

}  // namespace

void multiply_steps(MatrixUnit unit, StepKind kind, const StepProduct& product,
                    Upcoming& upcoming) {
  ACL_ASSERT(product.rows > 0 && product.steps % granule(unit) == 0);
#if defined(ACL_HAS_AMX)
  if (unit == kAmx) return run_tiles<Amx>(kind, product, upcoming);
#endif
  (unit == kModelOfAmx ? run_tiles<ModelOfAmx> : run_vectors)(kind, product, upcoming);
}

UnitScope::UnitScope(MatrixUnit unit) : is_set_up_(unit == kAmx) {
#if defined(ACL_HAS_AMX)
  if (is_set_up_) asm volatile("sttilecfg %0\n\tldtilecfg %1" : "=m"(saved_) : "m"(kWholeTiles));
#endif
}

UnitScope::~UnitScope() {
#if defined(ACL_HAS_AMX)
  if (is_set_up_) asm volatile("ldtilecfg %0" : : "m"(saved_));
#endif
}

}  // namespace acl
