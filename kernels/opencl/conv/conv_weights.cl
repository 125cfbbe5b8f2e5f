// Copies strided weights into the dense matrix that the convolution kernels read.

typedef struct {
  Divisor length;
  long stride;
} WeightAxis;

typedef struct {
  long items, offset;
  WeightAxis axes[6];  // plane, row and column of the window, channel, group, filter
} WeightsPlan;

__kernel void dense_weights(__global const unit_t* strided, __global unit_t* dense,
                            const WeightsPlan plan) {
  if (get_global_id(0) >= plan.items) return;
  index_t item = get_global_id(0), from = plan.offset;
#pragma unroll
  for (int a = 5; a >= 0; --a)
    from += take(&item, plan.axes[a].length) * (index_t)plan.axes[a].stride;
  dense[get_global_id(0)] = strided[from];
}
