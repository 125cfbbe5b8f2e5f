// The launches of a job, as backends/gpu/launch.py writes them.
#pragma once

#include <vector>

#include "lowering/common/plan_reader.h"

namespace acl {

struct Launch {
  Index kernel, groups, group;
  Words buffers;  // by number
  Words plan;     // the kernel's last argument
};

inline std::vector<Launch> read_launches(PlanReader& plan) {
  std::vector<Launch> launches;
  for (Index left = plan.word(); left > 0; --left) {
    launches.push_back({plan.word(), plan.word(), plan.word(), plan.list(), plan.list()});
    require_intact(launches.back().groups > 0 && launches.back().group > 0);
  }
  return launches;
}

}  // namespace acl
