// What becomes of the float32 sums of a product in bfloat16: a Finisher, as pipeline.h defines it.
#pragma once

#include "kernels/cpu/gemm/epilogue.h"
#include "kernels/cpu/gemm/pipeline.h"
#include "kernels/cpu/simd/bfloat16.h"

namespace acl {

// activation((sum + bias) * scale + shift + addend), for `columns` columns from `first` on.
class Ending {
 public:
  struct Terms {
    Index first, columns;
    bool has_addend;
    const float* bias = nullptr;  // it and the scales start at column `first`
    FilterScales scales = {};
    Activation activation = {};
    DType addend_type = kFloat32, result_type = kFloat32;
  };

  Ending(MatrixUnit unit, const Terms& terms);

  Index vectors() const { return ceil_div(terms_.columns, kLanes); }
  bool is_slow() const { return terms_.activation.needs_pass(); }

  void operator()(Ints* sums, Pixels pixels, Index count) const {
    run_(*this, reinterpret_cast<float*>(sums), pixels, count);
  }

  ACL_INLINE void prefetch(Pixels pixels, Index count) const {
    pixels.prefetch(count, result_, addend_);
  }

 private:
  template <int kVectors, int kAddendBytes>
  static void run(const Ending& self, float* sums, Pixels pixels, Index count);

  Floats bias_[kSumVectors];
  FilterScales::Loaded scales_[kSumVectors];
  Clamp clamp_;
  Terms terms_;
  Range result_, addend_;  // the bytes of a row
  MatrixUnit unit_;
  void (*run_)(const Ending&, float*, Pixels, Index);
};

}  // namespace acl
