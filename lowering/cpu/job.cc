#include "lowering/cpu/job.h"

#include <atomic>
#include <string_view>

#include "kernels/cpu/base/kernel.h"
#include "lowering/common/stopwatch.h"

namespace acl {

Library sort_kernels(const Kernel* listed) {
  Library library;
  for (; listed; listed = listed->next) library.push_back(listed);
  std::sort(library.begin(), library.end(),
            [](const Kernel* a, const Kernel* b) { return std::string_view(a->name) < b->name; });
  return library;
}

CpuJob::CpuJob(const Index* words)
    : header_(*reinterpret_cast<const JobHeader*>(words)),
      memories_(reinterpret_cast<const Memory*>(&header_ + 1)),
      stages_(reinterpret_cast<const Stage*>(memories_ + header_.memories)),
      lists_(reinterpret_cast<const LaunchList*>(stages_ + header_.stages)),
      launches_(reinterpret_cast<const LaunchEntry*>(lists_ + header_.lists)),
      places_(reinterpret_cast<const Place*>(launches_ + header_.launches)),
      plans_(reinterpret_cast<const char*>(places_ + header_.places)) {}

bool CpuJob::suits(const Library& library) const {
  return std::all_of(launches_, launches_ + header_.launches, [&](const LaunchEntry& launch) {
    return launch.kernel < Index(library.size()) && launch.places <= kMostPlaces &&
           launch.plan_bytes == Index(library[launch.kernel]->plan_bytes);
  });
}

bool CpuJob::run(const Library& library, void* const* addresses, Scheduler& scheduler) const {
  Stopwatch watch(header_.tag);
  for (const Stage* stage = stages_; stage < stages_ + header_.stages;
       watch.lap(stage++ - stages_)) {
    if (stage->images == 0) {
      if (!run_list(stage->first_list, {}, library, addresses, scheduler)) return false;
      continue;
    }
    std::atomic<bool> has_failed = false;
    parallel_for(scheduler, stage->images * stage->lists, stage->band_bytes,
                 [&](Index item, void* bands) {
                   Scheduler alone = Scheduler::inside_item();
                   const Index list = stage->first_list + item % stage->lists;
                   if (!run_list(list, {bands, item / stage->lists}, library, addresses, alone))
                     has_failed = true;
                 });
    if (has_failed || scheduler.out_of_memory()) return false;
  }
  return true;
}

bool CpuJob::run_list(Index list, Band band, const Library& library, void* const* addresses,
                      Scheduler& scheduler) const {
  void* buffers[kMostPlaces];
  const LaunchEntry* first = launches_ + lists_[list].first_launch;
  for (const LaunchEntry* launch = first; launch < first + lists_[list].launches; ++launch) {
    for (Index i = 0; i < launch->places; ++i) {
      const Place& place = places_[launch->first_place + i];
      if (place.kind == kNull) {
        buffers[i] = nullptr;
        continue;
      }
      void* start = place.kind == kInBands ? band.memory : addresses[place.memory];
      buffers[i] = static_cast<char*>(start) + place.offset + band.image * place.image_stride;
    }
    std::fill(buffers + launch->places, buffers + kMostPlaces, nullptr);
    scheduler.buffers = buffers;
    library[launch->kernel]->run(plans_ + launch->plan_offset, scheduler);
    if (scheduler.out_of_memory()) return false;
  }
  return true;
}

}  // namespace acl
