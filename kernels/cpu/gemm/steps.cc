#include "kernels/cpu/gemm/steps.h"

#include "kernels/cpu/gemm/amx.h"

namespace acl {
namespace {

ACL_INLINE void fetch(std::uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

template <int kCount, int kIndex = 0, class Body>
ACL_INLINE void for_each_constant(const Body& body) {
  body(std::integral_constant<int, kIndex>());
  if constexpr (kIndex + 1 < kCount) for_each_constant<kCount, kIndex + 1>(body);
}

// Tiles 0 to 3 hold sums, 4 and 5 the left factor, and 6 and 7 the right.
template <class Unit, StepKind kKind, int kDown, int kAcross>
void multiply_tiles(const StepProduct& product, Index vector, Upcoming& upcoming) {
  Unit unit;
  const auto place = [&](int tile, Index stride) ACL_LAMBDA {
    return tile / kAcross * kTileSide * stride + (vector + tile % kAcross) * kVectorBytes;
  };
  for_each_constant<kDown * kAcross>([&](auto tile) ACL_LAMBDA {
    const Byte* start = static_cast<const Byte*>(product.start);
    if (!start) return unit.template clear<tile()>();
    unit.template load_tile<tile()>(start + place(tile, product.start_stride),
                                    product.start_stride);
  });
  const Index left_stride = product.left_stride, vector_stride = product.panel.vector_stride;
  const Index fetched = upcoming.step * kTileSide / product.passes();
  Chore* const chore = upcoming.chore;
  std::uintptr_t next = upcoming.next;
  const auto multiply_upper = [&](auto v) ACL_LAMBDA {
    unit.template multiply<kKind, v(), 4, 6 + v() % 2>();
  };
  // These lag by a turn, so that each tile is loaded as soon as its last product is under way.
  const auto multiply_lower = [&](auto v) ACL_LAMBDA {
    if constexpr (kDown == 2) unit.template multiply<kKind, kAcross + v(), 5, 6 + v()>();
  };
  bool has_started = false;
  for (const Run *run = product.runs, *end = run + product.run_count; run < end; ++run) {
    const Byte* left = static_cast<const Byte*>(product.left) + run->in_row * kWordBytes;
    const Word* panel = product.panel.vector_at(run->in_panel, vector * kLanes);
    for (Index steps = run->steps; steps > 0; steps -= kTileSide) {
      const auto load_panel = [&](auto v) ACL_LAMBDA {
        unit.template stream_tile<6 + v() % 2>(panel + v * vector_stride);
      };
      unit.template load_tile<4>(left, left_stride);
      for_each_constant<kAcross>([&](auto v) ACL_LAMBDA {
        if (has_started) multiply_lower(v);
        load_panel(v);
        if constexpr (kDown == 1) multiply_upper(v);
      });
      if constexpr (kDown == 2) {
        unit.template load_tile<5>(left + kTileSide * left_stride, left_stride);
        for_each_constant<kAcross>(multiply_upper);
      }
      has_started = true;
      for (Index line = 0; line < fetched; line += 64) fetch(next + line);
      if (chore) chore->do_some(*chore);
      next += fetched, left += kVectorBytes, panel += kTileSide * kLanes;
    }
  }
  upcoming.next = next;
  if (has_started) for_each_constant<kAcross>(multiply_lower);
  for_each_constant<kDown * kAcross>([&](auto tile) ACL_LAMBDA {
    Byte* sums = static_cast<Byte*>(product.sums);
    unit.template store_tile<tile()>(sums + place(tile, product.sums_stride), product.sums_stride);
  });
}

// A product has to wait for the one before it in the same tile, so each pass fills all that it can.
template <class Unit, StepKind kKind>
void run_tiles(const StepProduct& product, Upcoming& upcoming) {
  if (product.rows <= kTileSide) {
    return with_constant<1, kSumVectors>(product.vectors, [&](auto across) {
      multiply_tiles<Unit, kKind, 1, across()>(product, 0, upcoming);
    });
  }
  for (Index vector = 0; vector < product.vectors; vector += 2) {
    with_constant<1, 2>(std::min<Index>(2, product.vectors - vector), [&](auto across) {
      multiply_tiles<Unit, kKind, 2, across()>(product, vector, upcoming);
    });
  }
}

template <class Unit>
void run_tiles(StepKind kind, const StepProduct& product, Upcoming& upcoming) {
  if (kind == kByteSteps) return run_tiles<Unit, kByteSteps>(product, upcoming);
  run_tiles<Unit, kBfloat16Steps>(product, upcoming);
}

template <class V>
ACL_INLINE V start_of(const StepProduct& product, Index row, Index vector) {
  const Byte* start = static_cast<const Byte*>(product.start);
  return start ? load<V>(start + row * product.start_stride + vector * kVectorBytes) : V{};
}

ACL_INLINE Byte* sums_at(const StepProduct& product, Index row, Index vector) {
  return static_cast<Byte*>(product.sums) + row * product.sums_stride + vector * kVectorBytes;
}

#if defined(ACL_HAS_AMX)
// AVX-512 BF16.
template <int kRows, int kVectors>
__attribute__((noinline)) void multiply_dots(const StepProduct& given, Upcoming& upcoming) {
  const StepProduct product = given;  // out of reach of the stores
  Floats sums[kRows][kVectors];
  ACL_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i)
    sums[i / kVectors][i % kVectors] = start_of<Floats>(product, i / kVectors, i % kVectors);
  const Byte* rows[kRows];
  ACL_UNROLL
  for (int r = 0; r < kRows; ++r)
    rows[r] = static_cast<const Byte*>(product.left) + r * product.left_stride;
  const Index fetched = upcoming.step;
  std::uintptr_t next = upcoming.next;
  for (const Run* run = product.runs; run < product.runs + product.run_count; ++run) {
    const Word* panel = product.panel.words + run->in_panel * kVectors * kLanes;
    Index k = kWordBytes * run->in_row;
    _Pragma("GCC unroll 1") for (const Index end = k + kWordBytes * run->steps; k < end;
                                 k += kWordBytes) {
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
  }
  upcoming.next = next;
  ACL_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i)
    store(sums_at(product, i / kVectors, i % kVectors), sums[i / kVectors][i % kVectors]);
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
  Ints sums[kPairs][kVectors][2];
  const auto for_each_sum = [&](const auto& body) ACL_LAMBDA {
    ACL_UNROLL
    for (int i = 0; i < kPairs * kVectors; ++i)
      body(sums[i / kVectors][i % kVectors], i / kVectors * 2, i % kVectors);
  };
  for_each_sum([&](Ints* sum, int row, int v) ACL_LAMBDA {
    const Ints upper = start_of<Ints>(product, row, v), lower = start_of<Ints>(product, row + 1, v);
    sum[0] = lows(upper, lower), sum[1] = highs(upper, lower);
  });
  const Index stride = product.left_stride, fetched = 2 * upcoming.step;
  std::uintptr_t next = upcoming.next;
  for (const Run* run = product.runs; run < product.runs + product.run_count; ++run) {
    const Byte* left = static_cast<const Byte*>(product.left) + run->in_row * kWordBytes;
    const Word* panel = product.panel.words + run->in_panel * kVectors * kLanes;
    for (Index steps = run->steps; steps > 0; steps -= 2, left += 8) {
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
  }
  upcoming.next = next;
  for_each_sum([&](Ints* sum, int row, int v) ACL_LAMBDA {
    store(sums_at(product, row, v), lows(sum[0], sum[1]));
    store(sums_at(product, row + 1, v), highs(sum[0], sum[1]));
  });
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
  ACL_ASSERT(product.rows > 0 && product.steps() % granule(unit) == 0);
#if defined(ACL_HAS_AMX)
  if (unit == kAmx) return run_tiles<Amx>(kind, product, upcoming);
#endif
  if (unit == kModelOfAmx) return run_tiles<ModelOfAmx>(kind, product, upcoming);
  run_vectors(kind, product, upcoming);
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
