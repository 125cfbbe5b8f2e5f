// A compiled function: instructions over numbered slots, each of which holds an array's storage.
// acl_jax/device/code.py writes them.
#pragma once

#include "lowering/runtime/stream.h"

namespace acl::runtime {

// Runs the host's step with this number. Returns null, or the text of an error.
using HostStep = const char* (*)(Index step, void* const* arrays);

class Executable {
 public:
  // The first slots get the arguments, and the next ones the constants.
  Executable(Stream& stream, std::vector<Index> words, std::vector<Storage> constants,
             HostStep run_on_host);
  Executable(const Executable&) = delete;

  // Enqueues the work and returns the results. It waits for the device only to decide a branch, and
  // before a step on the host. An argument that nothing else shares may be overwritten.
  std::vector<Storage> run(std::vector<Storage> arguments) const;

  Stream& stream;

 private:
  // What each does with its lists.
  enum Operation : Index {
    kAllocate,  // [slot, bytes]
    kFree,      // [slots...]
    kShare,     // [targets...] [sources...], all at once
    kOwn,       // [slot, bytes]: copies the storage if anything else has it
    kLaunch,    // [kernel, groups, group, slots...] [plan]
    kJump,      // [target]
    kBranch,    // [slot, bytes] [targets...]: by the slot's number; the last if it is out of range
    kCount,     // [counter, turns]
    kRepeat,    // [counter, target]: jumps if the counter has run out, and otherwise counts down
    kHost,      // [step, inputs] [slot, bytes, ...]: the inputs, then the outputs
  };

  struct Instruction {
    Index operation;
    Words first, second;
  };

  void call_host(const Instruction& instruction, std::vector<Storage>& slots) const;

  const std::vector<Index> words_;
  const std::vector<Storage> constants_;
  const HostStep run_on_host_;
  Index arguments_, slots_, counters_;
  Words results_;
  std::vector<Instruction> instructions_;
};

}  // namespace acl::runtime
