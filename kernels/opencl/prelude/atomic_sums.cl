// OpenCL C 1.2 has no atomic addition of floats. The order of the terms may differ between runs.
static inline void add_atomically(__global float* sum, float term) {
  __global uint* word = (__global uint*)sum;
  uint seen = 0, expected;
  do {
    expected = seen;
    seen = atomic_cmpxchg(word, expected, as_uint(as_float(expected) + term));
  } while (seen != expected);
}
