// Softmax along the middle axis of [outer, length, inner]. A team takes one row along that axis.
#include "team.cl"

typedef struct {
  long rows, length;
  Divisor inner;
  long is_log;
  float beta, unused;
} SoftmaxPlan;

// The teams that fill the last work-group repeat the last row, and store nothing.
static inline index_t row_start(SoftmaxPlan plan) {
  index_t outer = min(team_number(), (index_t)plan.rows - 1);
  const index_t inner = take(&outer, plan.inner);
  return outer * (index_t)(plan.length * plan.inner.value) + inner;
}

#define EACH_ELEMENT(at)                                                      \
  for (index_t i = team_member(), at = start + i * (index_t)plan.inner.value; \
       i < (index_t)plan.length; i += TEAM, at += TEAM * (index_t)plan.inner.value)

__kernel void TEAM_KERNEL softmax(__global const float* x, __global float* restrict result,
                                  const SoftmaxPlan plan) {
  TEAM_ROOM(room);
  const index_t start = row_start(plan);
  float pair[2] = {-INFINITY, 0};
  EACH_ELEMENT (at) pair[0] = fmax(pair[0], plan.beta * x[at]);
  team_merge(pair, true, room);
  const float most = pair[0];
  LongSum powers = {0, 0};
  EACH_ELEMENT (at) add_term(&powers, exp(plan.beta * x[at] - most));
  pair[1] = powers.total;
  team_merge(pair, false, room);
  if (team_number() >= plan.rows) return;
  const float total = plan.is_log ? log(pair[1]) : 1 / pair[1];
  EACH_ELEMENT (at) {
    const float shifted = plan.beta * x[at] - most;
    result[at] = plan.is_log ? shifted - total : exp(shifted) * total;
  }
}

__kernel void TEAM_KERNEL softmax_adjoint(__global const float* result,
                                          __global const float* cotangent,
                                          __global float* restrict gradient,
                                          const SoftmaxPlan plan) {
  TEAM_ROOM(room);
  const index_t start = row_start(plan);
  float pair[2] = {0, 0};
  EACH_ELEMENT (at) pair[0] += plan.is_log ? cotangent[at] : cotangent[at] * result[at];
  team_merge(pair, false, room);
  if (team_number() >= plan.rows) return;
  EACH_ELEMENT (at) {
    const float y = result[at], change = cotangent[at];
    gradient[at] = plan.beta * (plan.is_log ? change - exp(y) * pair[0] : y * (change - pair[0]));
  }
}
