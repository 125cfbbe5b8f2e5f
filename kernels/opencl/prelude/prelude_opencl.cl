// What kernels must spell differently in OpenCL C and in CUDA; prelude_cuda.cl is the other half.

// Bin edges must round as other back ends' do, so a multiply and an add fuse only by asking.
#pragma OPENCL FP_CONTRACT OFF

// Follows __kernel where the kernel depends on the size of its work-group.
#define GROUP_OF(items) __attribute__((reqd_work_group_size(items, 1, 1)))
// Follows __kernel where loads should go out together, however many registers that takes.
#define MANY_LOADS
// Declares an array in local memory. A pointer to it is __local.
#define SHARED __local

// For sums, where either one rounding or two will do. `fma` is emulated, many times slower, on a
// device that lacks it. NVIDIA's driver is told HAS_FMA, and a CPU's compiler names the extension.
#if defined(FP_FAST_FMAF) || defined(HAS_FMA) || defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define multiply_add fma
#else
#define multiply_add mad
#endif

typedef char schar;

static inline float max_keeping_nan(float a, float b) { return a > b || isnan(a) ? a : b; }

static inline float widen_FLOAT16(ushort bits) { return vload_half(0, (const half*)&bits); }

static inline ushort narrow_FLOAT16(float value) {
  ushort bits;
  vstore_half_rte(value, 0, (half*)&bits);
  return bits;
}
