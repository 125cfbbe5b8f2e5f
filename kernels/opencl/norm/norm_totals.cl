// The gradients of a norm's gamma and beta: a team adds up one channel of two adjacent rows, of
// which there are `count` pairs.
#include "team.cl"

typedef struct {
  long offset, count, pitch, channels;
} TotalsPlan;

__kernel void TEAM_KERNEL norm_totals(__global const float* sums, __global float* of_gamma,
                                      __global float* of_beta, const TotalsPlan plan) {
  TEAM_ROOM(room);
  const index_t channel = min(team_number(), (index_t)plan.channels - 1);
  float pair[2] = {0, 0};
  for (index_t i = team_member(); i < (index_t)plan.count; i += TEAM) {
    EACH (k, 2) pair[k] += sums[plan.offset + i * plan.pitch + k * plan.channels + channel];
  }
  team_merge(pair, false, room);
  if (team_member() == 0 && team_number() < plan.channels)
    of_gamma[channel] = pair[0], of_beta[channel] = pair[1];
}
