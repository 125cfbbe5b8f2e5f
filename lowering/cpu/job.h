// Runs the stages of a job, as kernels/cpu/base/job.h lays them out. It knows nothing of XLA.
#pragma once

#include <vector>

#include "kernels/cpu/base/job.h"
#include "lowering/cpu/scheduler.h"

namespace acl {

// One instruction set's kernels, in the order of their names.
using Library = std::vector<const Kernel*>;
Library sort_kernels(const Kernel* listed);

// A view of a job's words, which must outlive it.
class CpuJob {
 public:
  explicit CpuJob(const Index* words);

  const JobHeader& header() const { return header_; }
  const Memory& memory(Index number) const { return memories_[number]; }

  // Whether the library has each launch's kernel, and that kernel takes a plan of that size.
  bool suits(const Library& library) const;

  // `addresses` has the start of each Memory. Returns false if scratch memory ran out.
  bool run(const Library& library, void* const* addresses, Scheduler& scheduler) const;

 private:
  // The band buffers and the image of a banded stage's item.
  struct Band {
    void* memory = nullptr;
    Index image = 0;
  };

  bool run_list(Index list, Band band, const Library& library, void* const* addresses,
                Scheduler& scheduler) const;

  const JobHeader& header_;
  const Memory* memories_;
  const Stage* stages_;
  const LaunchList* lists_;
  const LaunchEntry* launches_;
  const Place* places_;
  const char* plans_;
};

}  // namespace acl
