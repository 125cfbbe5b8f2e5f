#include "kernels/cpu/matmul/strip.h"

#include "kernels/cpu/gemm/tile_sums.h"

namespace acl {
namespace {

template <int kRows, int kVectors>
__attribute__((noinline)) void multiply_tile(const Strip& strip, const Panel& panel, Index row,
                                             Index column, Fetcher& fetcher) {
  ACL_ASSERT(row + kRows <= strip.rows && column + panel.columns <= strip.columns);
  ACL_ASSERT(ceil_div(panel.columns, kLanes) == kVectors && strip.depth > 0);
  TileSums<kRows, kVectors> tile = {};
  const float* inputs[kRows];
  ACL_UNROLL
  for (int r = 0; r < kRows; ++r) inputs[r] = strip.inputs + (row + r) * strip.input_stride;
  const float* weights = panel.data;
  const Index stride = panel.stride, unrolled = strip.depth / kUnroll * kUnroll;
  Index k = 0;
  while (k < unrolled) {
    fetcher.take_turn();
    const Index end = std::min(unrolled, k + Fetcher::kTurnSteps);
    _Pragma("GCC unroll 1") for (; k < end; k += kUnroll) {
      if constexpr (kMultipliesByLane) {
        tile.steps_by_lane(weights, inputs, k, stride);
      } else {
        ACL_UNROLL
        for (int u = 0; u < kUnroll; ++u) {
          tile.step(weights, [&](int r) ACL_LAMBDA { return inputs[r][k + u]; }, stride);
        }
      }
    }
  }
  _Pragma("GCC unroll 1") for (; k < strip.depth; ++k)
      tile.step(weights, [&](int r) ACL_LAMBDA { return inputs[r][k]; }, stride);

  const Index pitch = strip.target_stride, corner = row * pitch + column;
  const auto add = [&](const float* values, Index step) ACL_LAMBDA {
    tile.for_each(panel.columns, [&](Floats& sum, int r, int first, Index lanes) ACL_LAMBDA {
      sum += load_first<Floats>(values + r * step + first, lanes);
    });
  };
  if (strip.addend) add(strip.addend + corner, pitch);
  if (strip.bias) add(strip.bias + column, 0);
  if (strip.activation.function == kClamp) {
    const Clamp clamp(strip.activation);
    tile.for_each(0, [&](Floats& sum, int, int, Index) ACL_LAMBDA { sum = clamp(sum); });
  }
  tile.for_each(panel.columns,
                [target = strip.target + corner, pitch](Floats& sum, int r, int first, Index lanes)
                    ACL_LAMBDA { store_first(target + r * pitch + first, sum, lanes); });
}

}  // namespace

void multiply_strip(const Strip& strip, Fetcher& fetcher) {
  ACL_ASSERT(strip.rows > 0 && strip.panel_count > 0 && strip.inputs && strip.target);
  const int most_rows = max_rows(ceil_div(strip.panels[0].columns, kLanes));
  const Index tiles = ceil_div(strip.rows, most_rows);
  fetcher.spread_over(tiles * strip.panel_count * ceil_div(strip.depth, Fetcher::kTurnSteps));
  const Index shortest = strip.rows / tiles, taller = strip.rows % tiles;
  for (Index tile = 0, row = 0; tile < tiles; ++tile) {
    const Index height = shortest + (tile < taller);
    for (Index index = 0, column = 0; index < strip.panel_count; ++index) {
      const Panel& panel = strip.panels[index];
      with_constant<1, kMostPanelVectors>(ceil_div(panel.columns, kLanes), [&](auto vectors) {
        constexpr int kVectors = decltype(vectors)::value;
        with_constant<1, max_rows(kVectors)>(height, [&](auto rows) {
          multiply_tile<decltype(rows)::value, kVectors>(strip, panel, row, column, fetcher);
        });
      });
      column += panel.columns;
    }
    for (Index r = row; strip.activation.needs_pass() && r < row + height; ++r)
      strip.activation.apply(strip.target + r * strip.target_stride, strip.columns);
    row += height;
  }
}

}  // namespace acl
