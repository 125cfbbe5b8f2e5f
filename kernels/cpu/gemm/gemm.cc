#include "kernels/cpu/gemm/gemm.h"

#include "kernels/cpu/gemm/tile_sums.h"

namespace acl {
namespace {

constexpr int fetches_per_unroll(int vectors) { return ceil_div(vectors * kVectorBytes, 64); }

template <int kRows, int kVectors>
struct Tile : TileSums<kRows, kVectors> {
  using TileSums<kRows, kVectors>::sums;
  using TileSums<kRows, kVectors>::for_each;

  ACL_INLINE void begin(const Product& product, Index row) {
    ACL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const float* start = product.start + (row + r) * product.start_stride;
      ACL_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = load<Floats>(start + v * kLanes);
    }
  }

  ACL_INLINE void finish(const Product& product, Index row) {
    if (product.scales.scale) {
      for_each(product.columns, [&](Floats& sum, int, int column, Index lanes) ACL_LAMBDA {
        sum = multiply_add(sum, load_first<Floats>(product.scales.scale + column, lanes),
                           load_first<Floats>(product.scales.shift + column, lanes));
      });
    }
    if (product.addends) {
      const float* const* addends = product.addends + row;
      for_each(product.columns,
               [&, offset = product.addend_offset](Floats& sum, int r, int column, Index lanes)
                   ACL_LAMBDA { sum += load_first<Floats>(addends[r] + offset + column, lanes); });
    }
    if (product.activation.function == kClamp) {
      const Clamp clamp(product.activation);
      for_each(0, [&](Floats& sum, int, int, Index) ACL_LAMBDA { sum = clamp(sum); });
    }
    float* targets[kRows];
    ACL_UNROLL
    for (int r = 0; r < kRows; ++r) targets[r] = product.targets[row + r] + product.target_offset;
    for_each(product.columns, [&](Floats& sum, int r, int column, Index lanes)
                                  ACL_LAMBDA { store_first(targets[r] + column, sum, lanes); });
  }
};

template <int kRows, int kVectors>
__attribute__((noinline)) void direct_tile(const Product& product, Index row, FetchRange* ahead) {
  ACL_ASSERT(row + kRows <= product.rows && ceil_div(product.columns, kLanes) == kVectors);
  ACL_ASSERT(product.segments == 0 || (product.inputs && product.panels));
  Tile<kRows, kVectors> tile;
  tile.begin(product, row);
  std::uintptr_t line = ahead ? ahead->next : reinterpret_cast<std::uintptr_t>(kZeroRow);
  const std::uintptr_t line_step = ahead ? 64 : 0;
  for (Index segment = 0; segment < product.segments; ++segment) {
    const float* inputs[kRows];
    ACL_UNROLL
    for (int r = 0; r < kRows; ++r)
      inputs[r] = product.inputs[segment * product.inputs_stride + row + r];
    const float* panel = product.panels[segment];
    Index k = product.input_offset;
    const Index end = k + product.depth;
    for (; k + kUnroll <= end; k += kUnroll) {
      ACL_UNROLL
      for (int u = 0; u < kUnroll; ++u) {
        if (u < fetches_per_unroll(kVectors)) {
          __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
          line += line_step;
        }
        if constexpr (!kMultipliesByLane)
          tile.step(panel, [&](int r) ACL_LAMBDA { return inputs[r][k + u]; });
      }
      if constexpr (kMultipliesByLane) tile.steps_by_lane(panel, inputs, k);
    }
    _Pragma("GCC unroll 1") for (; k < end; ++k)
        tile.step(panel, [&](int r) ACL_LAMBDA { return inputs[r][k]; });
  }
  if (ahead) ahead->next = line;
  tile.finish(product, row);
}

template <int kRows, int kVectors>
__attribute__((noinline)) void transposed_tile(const Product& product, Index row) {
  ACL_ASSERT(row + kRows <= product.rows && ceil_div(product.columns, kLanes) == kVectors);
  Tile<kRows, kVectors> tile;
  tile.begin(product, row);
  const float* panel = product.panels[0];
  const Index offset = product.input_offset + row;
  for (Index k = 0; k < product.depth; ++k) {
    const float* input = product.inputs[k] + offset;
    tile.step(panel, [&](int r) ACL_LAMBDA { return input[r]; });
  }
  tile.finish(product, row);
}

// Calls run(rows, vectors, first row) for each tile.
template <class Run>
ACL_INLINE void for_each_tile(const Product& product, const Run& run) {
  ACL_ASSERT(product.rows > 0 && product.depth >= 0 && product.start && product.targets);
  with_constant<1, kMaxVectors>(ceil_div(product.columns, kLanes), [&](auto vectors) {
    constexpr int kMaxRows = max_rows(decltype(vectors)::value);
    for_each_even_tile<kMaxRows>(product.rows, [&](Range tile) ACL_LAMBDA {
      with_constant<1, kMaxRows>(tile.size(), [&](auto rows) { run(rows, vectors, tile.begin); });
      for (Index r = tile.begin; product.activation.needs_pass() && r < tile.end; ++r) {
        product.activation.apply(product.targets[r] + product.target_offset, product.columns);
      }
    });
  });
}

}  // namespace

void multiply(const Product& product, Lookahead& lookahead) {
  for_each_tile(product, [&](auto rows, auto vectors, Index row) {
    direct_tile<decltype(rows)::value, decltype(vectors)::value>(product, row,
                                                                 lookahead.most_urgent());
  });
}

void multiply_transposed(const Product& product) {
  for_each_tile(product, [&](auto rows, auto vectors, Index row) {
    transposed_tile<decltype(rows)::value, decltype(vectors)::value>(product, row);
  });
}

}  // namespace acl
