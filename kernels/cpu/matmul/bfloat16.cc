// A batch of matrix products in bfloat16. An item is some members of the batch, and a piece each of
// the rows and the columns. The sums of one chunk of the depth wait in the result for the next.
#include "kernels/cpu/conv/bfloat16.h"

#include "kernels/cpu/matmul/matmul.h"

namespace acl {
namespace {

struct Bfloat16MatmulPlan {
  MatrixProduct product;
  Arithmetic arithmetic;
  Index is_packed;    // whether `b` is the result of `pack_bfloat16`
  Index chunk_depth;  // whole granules of steps
  Index batch_pieces, row_pieces, column_pieces;
};

class Bfloat16MatmulItem {
 public:
  Bfloat16MatmulItem(const Bfloat16MatmulPlan& plan, const Context& context, Arena& arena)
      : plan_(plan),
        product_(plan.product),
        arithmetic_(plan.arithmetic),
        context_(context),
        left_(take_left(arena, arithmetic_, ceil_div(product_.rows, plan.row_pieces),
                        plan.chunk_depth / 2)),
        panel_(arena.take<Word>(arithmetic_.parts * plan.chunk_depth / 2 * kSumColumns)) {}

  void run(Index item) const {
    const UnitScope scope(arithmetic_.unit);
    const Index pieces = plan_.row_pieces * plan_.column_pieces;
    const Range members = piece_of(product_.count, plan_.batch_pieces, item / pieces);
    const Range rows =
        piece_of(product_.rows, plan_.row_pieces, item % pieces / plan_.column_pieces);
    const Range blocks = piece_of(ceil_div(product_.columns, kSumColumns), plan_.column_pieces,
                                  item % plan_.column_pieces);
    const Matrices& a = product_.a;
    for (Index index = members.begin; index < members.end; ++index) {
      const Member member = product_.member(context_, index);
      for (Index k = 0; k < product_.depth; k += plan_.chunk_depth) {
        const Range depth{k, std::min(product_.depth, k + plan_.chunk_depth)};
        round_matrix(arithmetic_, kLeftFactor, left_,
                     member.a + rows.begin * a.row_stride + k * a.column_stride, rows.size(),
                     a.row_stride, depth.size(), a.column_stride);
        for (Index block = blocks.begin; block < blocks.end; ++block)
          run_block(member, rows, depth, block * kSumColumns);
      }
    }
  }

 private:
  void run_block(const Member& member, Range rows, Range depth, Index column) const {
    const Index columns = std::min<Index>(kSumColumns, product_.columns - column);
    const Index width = round_up(columns, kLanes), steps = arithmetic_.steps(depth.size());
    Factor panel = Factor::panel(arithmetic_.unit, panel_, width, steps, arithmetic_.parts);
    const Word* next = nullptr;
    if (plan_.is_packed) {
      const Bfloat16Panels panels = {arithmetic_, 1, product_.depth};
      Word* words = buffer<Word>(context_, kRight);
      panel = panels.panel(words, column, width).at(depth.begin / 2, 0);
      if (depth.size() == product_.depth) next = panels.panel(words, column + width, width).words;
    } else {
      const Matrices& b = product_.b;
      round_matrix(arithmetic_, kRightFactor, panel,
                   member.b + depth.begin * b.row_stride + column * b.column_stride, columns,
                   b.column_stride, depth.size(), b.row_stride);
    }
    const float* addend = depth.begin == 0 ? member.residual : member.result;
    Ending::Terms terms = {column, columns, addend != nullptr};
    if (depth.end == product_.depth) {
      const float* bias = buffer<const float>(context_, kColumnBias);
      terms.bias = bias ? bias + column : nullptr, terms.activation = product_.activation;
    }
    RoundedProduct(arithmetic_, left_, panel, steps)
        .finish({0, rows.size()}, {arithmetic_.unit, terms}, next, [&](Index r) {
          const Index at = (rows.begin + r) * product_.columns;
          return std::pair(member.result + at, addend ? addend + at : nullptr);
        });
  }

  const Bfloat16MatmulPlan& plan_;
  const MatrixProduct& product_;
  const Arithmetic arithmetic_;
  const Context& context_;
  Factor left_;
  Word* panel_;
};

void matmul_bfloat16(const Bfloat16MatmulPlan& plan, Context& context) {
  ACL_ASSERT(plan.chunk_depth % (2 * granule(plan.arithmetic.unit)) == 0);
  Arena sizes(nullptr);
  Bfloat16MatmulItem(plan, context, sizes);
  const Index items = plan.batch_pieces * plan.row_pieces * plan.column_pieces;
  parallel_for(context, items, sizes.used(), [&](Index item, void* scratch) {
    Arena arena(scratch);
    Bfloat16MatmulItem(plan, context, arena).run(item);
  });
}
ACL_KERNEL(matmul_bfloat16);

}  // namespace
}  // namespace acl
