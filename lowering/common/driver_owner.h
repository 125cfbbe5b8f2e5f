// The process that opened a GPU driver. A forked one has none of the driver's threads, so it must
// not call the driver at all.
#pragma once

#include <unistd.h>

#include <atomic>

namespace acl {

class DriverOwner {
 public:
  void claim() { process_ = getpid(); }
  bool is_forked() const { return process_ != 0 && process_ != getpid(); }

 private:
  std::atomic<pid_t> process_ = 0;
};

}  // namespace acl
