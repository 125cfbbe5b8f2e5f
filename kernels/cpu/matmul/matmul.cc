// A batch of matrix products, in register tiles. An item is a box of the work: some members of the
// batch, and a piece each of the rows, the columns and the depth. It runs as *passes*, each of
// which multiplies the item's rows by one strip of `b`. The rows' chunk of the depth stays in the
// second-level cache while the strips go by, and the sums wait in the result for the next chunk.
//
// Each pass fetches what the next will read, so weights stream from memory behind the arithmetic.
#include "kernels/cpu/matmul/matmul.h"

#include "kernels/cpu/base/arena.h"
#include "kernels/cpu/base/transpose.h"
#include "kernels/cpu/matmul/strip.h"

namespace acl {
namespace {

// How `b` becomes panels: it is panels already, as `pack_panels` makes them; it is read where it
// lies; or each strip is copied just before it is used.
enum PanelSource : Index { kPacked, kInPlace, kCopied };

struct MatmulPlan {
  MatrixProduct product;
  PanelSource source;
  Index panel_columns, strip_panels, chunk_depth;
  Index batch_pieces, row_pieces, column_pieces;
  Index depth_pieces;  // each has a whole result of its own, and there is then no epilogue
  Index fetches;       // whether the operands are too large to be in the cache already
};

struct Box {
  Range members, rows, columns, depth;
  Index depth_piece;

  Box(const MatmulPlan& plan, Index item) {
    const MatrixProduct& product = plan.product;
    const auto take = [&](Index total, Index pieces) {
      const Index index = item % pieces;
      item /= pieces;
      return piece_of(total, pieces, index);
    };
    const Range panels = take(ceil_div(product.columns, plan.panel_columns), plan.column_pieces);
    columns = {panels.begin * plan.panel_columns,
               std::min(product.columns, panels.end * plan.panel_columns)};
    rows = take(product.rows, plan.row_pieces);
    members = take(product.count, plan.batch_pieces);
    depth_piece = item;
    depth = piece_of(product.depth, plan.depth_pieces, item);
  }
};

// Steps through the passes of one item.
class Pass {
 public:
  Box box;
  Index index;  // of the member
  Member member;
  Range depth, columns;

  Pass(const MatmulPlan& plan, const Context& context, Index item)
      : box(plan, item), plan_(&plan), context_(&context) {
    start_member(box.members.begin);
  }

  bool starts_chunk() const { return columns.begin == box.columns.begin; }
  bool starts_sums() const { return depth.begin == box.depth.begin; }
  bool ends_sums() const { return depth.end == box.depth.end; }

  // Moves on, unless this is the last.
  bool advance() {
    if (columns.end < box.columns.end) return start_strip(columns.end), true;
    if (!ends_sums()) return start_chunk(depth.end), true;
    if (index + 1 < box.members.end) return start_member(index + 1), true;
    return false;
  }

  const float* a() const {
    const Matrices& a = plan_->product.a;
    return member.a + box.rows.begin * a.row_stride + depth.begin * a.column_stride;
  }

  const float* b(Index column) const {
    const Matrices& b = plan_->product.b;
    return member.b + depth.begin * b.row_stride + column * b.column_stride;
  }

  const float* packed_panel(Index column) const {
    const Index width = std::min(plan_->panel_columns, plan_->product.columns - column);
    return member.b + column * plan_->product.depth + depth.begin * round_up(width, kLanes);
  }

  // Of the pass's part of the result, or of the residual.
  Index corner() const { return box.rows.begin * plan_->product.columns + columns.begin; }

 private:
  void start_member(Index first) {
    const MatrixProduct& product = plan_->product;
    index = first, member = product.member(*context_, first);
    member.result += box.depth_piece * product.count * product.rows * product.columns;
    start_chunk(box.depth.begin);
  }

  void start_chunk(Index first) {
    depth = {first, std::min(box.depth.end, first + plan_->chunk_depth)};
    start_strip(box.columns.begin);
  }

  void start_strip(Index first) {
    columns = {first,
               std::min(box.columns.end, first + plan_->strip_panels * plan_->panel_columns)};
  }

  const MatmulPlan* plan_;
  const Context* context_;
};

class MatmulItem {
 public:
  MatmulItem(const MatmulPlan& plan, const Context& context, Arena& arena)
      : plan_(plan),
        product_(plan.product),
        context_(context),
        // An odd number of cache lines, so that the rows fall in different sets.
        copied_stride_((ceil_div(plan.chunk_depth, 16) | 1) * 16),
        panels_(arena.take<Panel>(plan.strip_panels)),
        copied_rows_(arena.take<float>(
            is_a_transposed() ? ceil_div(product_.rows, plan.row_pieces) * copied_stride_ : 0)),
        copied_panels_(arena.take<float>(plan.chunk_depth * plan.panel_columns *
                                         (plan.source == kCopied ? plan.strip_panels : 1))) {}

  void run(Index item, Index items) {
    Pass pass(plan_, context_, item), next = pass;
    for (bool has_next = true; has_next; pass = next) {
      has_next = next.advance();
      fetcher_.clear();
      if (!has_next && item + 1 < items) next = Pass(plan_, context_, item + 1);
      if (plan_.fetches && (has_next || item + 1 < items)) fetch(next, pass);
      run_pass(pass);
    }
  }

 private:
  bool is_a_transposed() const { return product_.a.column_stride != 1; }

  void fetch_block(const float* first, const Matrices& matrices, Index rows, Index columns) {
    if (matrices.column_stride == 1) return fetcher_.add(first, rows, columns, matrices.row_stride);
    fetcher_.add(first, columns, rows, matrices.column_stride);
  }

  void fetch(const Pass& next, const Pass& current) {
    const Index rows = next.box.rows.size(), depth = next.depth.size(),
                columns = next.columns.size();
    if (next.starts_sums() && next.member.residual)
      fetcher_.add(next.member.residual + next.corner(), rows, columns, product_.columns);
    if (next.a() != current.a()) fetch_block(next.a(), product_.a, rows, depth);
    if (plan_.source == kPacked) {
      const Index width = plan_.panel_columns;
      fetcher_.add(next.packed_panel(next.columns.begin), ceil_div(columns, width), depth * width,
                   product_.depth * width);
    } else {
      fetch_block(next.b(next.columns.begin), product_.b, depth, columns);
    }
  }

  void run_pass(const Pass& pass) {
    Strip strip = {};
    strip.inputs = pass.a(), strip.input_stride = product_.a.row_stride;
    strip.rows = pass.box.rows.size(), strip.depth = pass.depth.size();
    if (is_a_transposed()) {
      if (pass.starts_chunk()) {
        transpose_matrix(copied_rows_, copied_stride_, pass.a(), product_.a.column_stride,
                         strip.depth, strip.rows);
      }
      strip.inputs = copied_rows_, strip.input_stride = copied_stride_;
    }
    strip.panels = panels_, strip.panel_count = find_panels(pass);
    strip.columns = pass.columns.size();
    strip.target = pass.member.result + pass.corner(), strip.target_stride = product_.columns;
    strip.addend = strip.target;
    if (pass.starts_sums())
      strip.addend = pass.member.residual ? pass.member.residual + pass.corner() : nullptr;
    if (pass.ends_sums()) {
      const float* bias = buffer<const float>(context_, kColumnBias);
      strip.bias = bias ? bias + pass.columns.begin : nullptr;
      strip.activation = product_.activation;
    }
    multiply_strip(strip, fetcher_);
  }

  // Fills `panels_`, and returns how many there are.
  Index find_panels(const Pass& pass) {
    Index count = 0;
    float* free = copied_panels_;
    for (Index first = pass.columns.begin; first < pass.columns.end; first += plan_.panel_columns) {
      const Index columns = std::min(plan_.panel_columns, pass.columns.end - first);
      const Index width = round_up(columns, kLanes);
      if (plan_.source == kPacked) {
        panels_[count++] = {pass.packed_panel(first), width, columns};
      } else if (plan_.source == kInPlace && columns == width) {
        panels_[count++] = {pass.b(first), product_.b.row_stride, columns};
      } else {
        copy_panel(free, pass.b(first), pass.depth.size(), columns);
        panels_[count++] = {free, width, columns};
        free += width * pass.depth.size();
      }
    }
    return count;
  }

  void copy_panel(float* panel, const float* source, Index depth, Index columns) const {
    const Index width = round_up(columns, kLanes), stride = product_.b.row_stride;
    if (product_.b.column_stride != 1) {
      for (Index k = 1; columns < width && k <= depth; ++k)
        store(panel + k * width - kLanes, Floats{});
      return transpose_matrix(panel, width, source, product_.b.column_stride, columns, depth);
    }
    with_constant<1, kMostPanelVectors>(width / kLanes, [&](auto vectors) {
      constexpr int kLast = (decltype(vectors)::value - 1) * kLanes;
      for (Index k = 0; k < depth; ++k, panel += width, source += stride) {
        ACL_UNROLL
        for (int i = 0; i < kLast; i += kLanes) store(panel + i, load<Floats>(source + i));
        store(panel + kLast, load_first<Floats>(source + kLast, columns - kLast));
      }
    });
  }

  const MatmulPlan& plan_;
  const MatrixProduct& product_;
  const Context& context_;
  Index copied_stride_;
  Panel* panels_;
  float *copied_rows_, *copied_panels_;
  Fetcher fetcher_;
};

void matmul(const MatmulPlan& plan, Context& context) {
  ACL_ASSERT(plan.panel_columns % kLanes == 0 && plan.panel_columns <= kMostPanelVectors * kLanes);
  ACL_ASSERT(plan.source != kInPlace || plan.product.b.column_stride == 1);
  ACL_ASSERT(plan.row_pieces <= plan.product.rows && plan.depth_pieces <= plan.product.depth);
  Arena sizes(nullptr);
  MatmulItem(plan, context, sizes);
  const Index items = plan.batch_pieces * plan.row_pieces * plan.column_pieces * plan.depth_pieces;
  parallel_for(context, items, sizes.used(), [&](Index item, void* scratch) {
    Arena arena(scratch);
    MatmulItem(plan, context, arena).run(item, items);
  });
}
ACL_KERNEL(matmul);

}  // namespace
}  // namespace acl
