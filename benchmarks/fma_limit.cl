// Nothing but independent multiply-adds: 4096 for each round, in each item.
__kernel void spin(__global float* result, float factor, int rounds) {
  float sums[16];
  for (int i = 0; i < 16; ++i) sums[i] = get_global_id(0) + i;
  for (int round = 0; round < 16 * rounds; ++round) {
#pragma unroll
    for (int i = 0; i < 256; ++i) sums[i % 16] = fma(sums[i % 16], factor, 0.5f);
  }
  for (int i = 1; i < 16; ++i) sums[0] += sums[i];
  result[get_global_id(0)] = sums[0];
}
