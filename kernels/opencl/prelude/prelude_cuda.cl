// Lets NVRTC compile the kernels, which are OpenCL C. Launches have one dimension.

#define __kernel extern "C" __global__
#define __global
#define __local
#define restrict __restrict__
#define GROUP_OF(items) __launch_bounds__(items)
#define MANY_LOADS __launch_bounds__(256, 1)
#define SHARED __shared__

#define get_local_id(axis) threadIdx.x
#define get_local_size(axis) blockDim.x
#define get_group_id(axis) blockIdx.x
#define get_global_id(axis) ((size_t)blockIdx.x * blockDim.x + threadIdx.x)
#define barrier(fence) __syncthreads()
#define atomic_or atomicOr
#define atomic_max atomicMax
#define atomic_cmpxchg atomicCAS
#define multiply_add fma

#define INFINITY __int_as_float(0x7F800000)
#define NAN __int_as_float(0x7FC00000)
#define FLT_MAX 3.402823466e+38f
#define INT_MAX 0x7FFFFFFF
#define INT_MIN (-INT_MAX - 1)

typedef signed char schar;
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;

static inline float as_float(uint bits) { return __uint_as_float(bits); }
static inline uint as_uint(float value) { return __float_as_uint(value); }
static inline int as_int(float value) { return __float_as_int(value); }
static inline uint mul_hi(uint a, uint b) { return __umulhi(a, b); }
static inline uint popcount(uint bits) { return __popc(bits); }
static inline ulong popcount(ulong bits) { return __popcll(bits); }
static inline ulong clz(ulong bits) { return __clzll(bits); }

template <class T>
static inline T clamp(T value, T low, T high) {
  return min(max(value, low), high);
}

static inline float max_keeping_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || isnan(a) ? a : b;
#endif
}

static inline float widen_FLOAT16(ushort bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

static inline ushort narrow_FLOAT16(float value) {
  ushort bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
