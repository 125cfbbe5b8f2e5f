// A batch of matrix products with few rows or few columns, where the depth is adjacent in both
// operands, as in a matrix times a vector. Nothing is copied: vectors run along the depth, and each
// sum is folded into one lane at the end.
#include "kernels/cpu/matmul/matmul.h"

namespace acl {
namespace {

constexpr int kTileColumns = 4;
constexpr int kTileRows = kVectorRegisters >= 32 ? 4 : 2;

struct DotsPlan {
  MatrixProduct product;
  Index batch_pieces, row_pieces, column_pieces;
};

// target[r * target_stride + c] is row r of `a` times row c of `b`.
template <int kRows, int kColumns>
__attribute__((noinline)) void dot_tile(const float* a, const float* b, Index depth, float* target,
                                        Index target_stride) {
  ACL_ASSERT(depth > 0);
  constexpr int kSums = kRows * kColumns;
  Floats sums[kSums] = {};
  for_each_vector(depth, [&](Index k, Index lanes) ACL_LAMBDA {
    Floats right[kColumns];
    ACL_UNROLL
    for (int c = 0; c < kColumns; ++c) right[c] = load_first<Floats>(b + c * depth + k, lanes);
    ACL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Floats left = load_first<Floats>(a + r * depth + k, lanes);
      ACL_UNROLL
      for (int c = 0; c < kColumns; ++c)
        sums[r * kColumns + c] = multiply_add(left, right[c], sums[r * kColumns + c]);
    }
  });
  constexpr int kFolded = std::min(kSums, kLanes);
  float totals[round_up(kSums, kLanes)];
  Floats padded[round_up(kSums, kFolded)] = {};
  ACL_UNROLL
  for (int i = 0; i < kSums; ++i) padded[i] = sums[i];
  ACL_UNROLL
  for (int i = 0; i < kSums; i += kLanes) {
    fold<kFolded>(padded + i, kAdd);
    store(totals + i, padded[i]);
  }
  ACL_UNROLL
  for (int r = 0; r < kRows; ++r)
    std::memcpy(target + r * target_stride, totals + r * kColumns, sizeof(float[kColumns]));
}

void multiply_dots(const MatrixProduct& product, const Member& member, Range rows, Range columns) {
  const Index depth = product.depth, stride = product.columns;
  for (Index column = columns.begin; column < columns.end; column += kTileColumns) {
    with_constant<1, kTileColumns>(
        std::min<Index>(kTileColumns, columns.end - column), [&](auto width) {
          for (Index row = rows.begin; row < rows.end; row += kTileRows) {
            with_constant<1, kTileRows>(std::min<Index>(kTileRows, rows.end - row),
                                        [&](auto height) {
                                          dot_tile<decltype(height)::value, decltype(width)::value>(
                                              member.a + row * depth, member.b + column * depth,
                                              depth, member.result + row * stride + column, stride);
                                        });
          }
        });
  }
}

// The epilogue of some adjacent results.
void finish_run(const Activation& activation, float* sums, const float* bias, const float* residual,
                Index count) {
  const Clamp clamp(activation);
  for_each_vector(count, [&](Index i, Index lanes) ACL_LAMBDA {
    Floats sum = load_first<Floats>(sums + i, lanes);
    if (residual) sum += load_first<Floats>(residual + i, lanes);
    if (bias) sum += load_first<Floats>(bias + i, lanes);
    store_first(sums + i, clamp(sum), lanes);
  });
  if (activation.needs_pass()) activation.apply(sums, count);
}

void matmul_dots(const DotsPlan& plan, Context& context) {
  const MatrixProduct& product = plan.product;
  ACL_ASSERT(product.a.column_stride == 1 && product.b.row_stride == 1);
  ACL_ASSERT(product.rows == 1 || product.a.row_stride == product.depth);
  ACL_ASSERT(product.columns == 1 || product.b.column_stride == product.depth);
  const float* bias = buffer<const float>(context, kColumnBias);
  const bool has_epilogue =
      bias || context.buffers[kAddend] || product.activation.function != kNone;
  const Index per_member = plan.row_pieces * plan.column_pieces;
  parallel_for(context, plan.batch_pieces * per_member, 0, [&](Index item, void*) {
    const Range members = piece_of(product.count, plan.batch_pieces, item / per_member);
    const Range rows =
        piece_of(product.rows, plan.row_pieces, item % per_member / plan.column_pieces);
    const Range columns = piece_of(product.columns, plan.column_pieces, item % plan.column_pieces);
    for (Index index = members.begin; index < members.end; ++index) {
      const Member member = product.member(context, index);
      multiply_dots(product, member, rows, columns);
      for (Index row = rows.begin; has_epilogue && row < rows.end; ++row) {
        const Index first = row * product.columns + columns.begin;
        finish_run(product.activation, member.result + first, bias ? bias + columns.begin : nullptr,
                   member.residual ? member.residual + first : nullptr, columns.size());
      }
    }
  });
}
ACL_KERNEL(matmul_dots);

}  // namespace
}  // namespace acl
