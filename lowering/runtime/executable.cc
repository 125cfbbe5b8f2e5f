#include "lowering/runtime/executable.h"

#include <algorithm>

namespace acl::runtime {
namespace {

constexpr Index kLaunchesPerFence = 1024;  // which keeps a long loop near the device

}  // namespace

Executable::Executable(Stream& stream, std::vector<Index> words, std::vector<Storage> constants,
                       HostStep run_on_host)
    : stream(stream),
      words_(std::move(words)),
      constants_(std::move(constants)),
      run_on_host_(run_on_host) {
  PlanReader plan(Words(words_.data(), words_.size()));
  arguments_ = plan.word(), slots_ = plan.word(), counters_ = plan.word(), results_ = plan.list();
  for (Index left = plan.word(); left > 0; --left)
    instructions_.push_back({plan.word(), plan.list(), plan.list()});
}

std::vector<Storage> Executable::run(std::vector<Storage> slots) const {
  require_intact(Index(slots.size()) == arguments_);
  slots.insert(slots.end(), constants_.begin(), constants_.end());
  slots.resize(slots_);
  std::vector<Index> counters(counters_);
  std::vector<cl::Handle> buffers;
  std::vector<Storage> moved;
  for (std::size_t next = 0, launches = 0; next < instructions_.size();) {
    const Instruction& instruction = instructions_[next++];
    const auto& [operation, first, second] = instruction;
    switch (operation) {
      case kAllocate:
        numbered(slots, first[0]) = stream.pool.take(first[1]);
        break;
      case kFree:
        for (const Index slot : first) numbered(slots, slot) = nullptr;
        break;
      case kShare:
        for (const Index slot : second) moved.push_back(numbered(slots, slot));
        for (std::size_t i = 0; i < first.size(); ++i)
          numbered(slots, first[i]) = std::move(numbered(moved, i));
        moved.clear();
        break;
      case kOwn: {
        Storage& storage = numbered(slots, first[0]);
        require_intact(storage != nullptr);
        if (storage.use_count() > 1 || storage->is_borrowed)
          storage = stream.copy(storage, first[1]);
        break;
      }
      case kLaunch: {
        buffers.clear();
        for (std::size_t i = 3; i < first.size(); ++i) {
          require_intact(numbered(slots, first[i]) != nullptr);
          buffers.push_back(slots[first[i]]->memory.get());
        }
        {
          const std::lock_guard<std::mutex> turn(stream.device.turn);
          stream.device.launch(first[0], first[1], first[2], buffers, second);
        }
        if (++launches % kLaunchesPerFence == 0) stream.mark();
        break;
      }
      case kJump:
        next = first[0];
        break;
      case kBranch: {
        std::uint32_t number = 0;
        require_intact(first[1] <= Index(sizeof number));
        stream.download(numbered(slots, first[0]), &number, first[1]);
        cl::check(cl::api.finish(stream.device.queue), "running");
        next = second[std::min<std::size_t>(number, second.size() - 1)];
        break;
      }
      case kCount:
        numbered(counters, first[0]) = first[1];
        break;
      case kRepeat:
        if (numbered(counters, first[0])-- <= 0) next = first[1];
        break;
      case kHost:
        call_host(instruction, slots);
        break;
      default:
        require_intact(false);
    }
  }
  for (const Index slot : results_) moved.push_back(numbered(slots, slot));
  return moved;
}

void Executable::call_host(const Instruction& instruction, std::vector<Storage>& slots) const {
  const Words places = instruction.second;
  const std::size_t inputs = instruction.first[1], count = places.size() / 2;
  std::vector<std::vector<char>> arrays(count);
  std::vector<void*> addresses;
  for (std::size_t i = 0; i < count; ++i) {
    arrays[i].resize(places[2 * i + 1] + 1);
    addresses.push_back(arrays[i].data());
  }
  // Whatever happens, the device must be done with the arrays before they go.
  const auto finish = [this] { return cl::api.finish(stream.device.queue); };
  const std::shared_ptr<void> at_end(nullptr, [&](void*) { finish(); });
  for (std::size_t i = 0; i < inputs; ++i)
    stream.download(numbered(slots, places[2 * i]), addresses[i], places[2 * i + 1]);
  cl::check(finish(), "running");
  if (const char* error = run_on_host_(instruction.first[0], addresses.data())) refuse(error);
  for (std::size_t i = inputs; i < count; ++i)
    numbered(slots, places[2 * i]) = stream.upload(addresses[i], places[2 * i + 1]);
}

}  // namespace acl::runtime
