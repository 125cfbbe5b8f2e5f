// Device memory that is used again without asking the driver. All work is on one in-order queue, so
// a block is free as soon as its last use has been enqueued.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "lowering/opencl/device.h"

namespace acl::runtime {

struct Block {
  cl::Memory memory;
  bool is_borrowed;  // from the host, which must never see it change
};

// Arrays share a block until one of them is to be overwritten. Null stands for no bytes.
using Storage = std::shared_ptr<const Block>;

class Pool {
 public:
  struct Usage {
    Index in_use = 0, peak = 0, held = 0, allocations = 0, largest = 0;
  };

  // `limit` is for all blocks together, and `block_limit` for each.
  Pool(const cl::Device& device, Index limit, Index block_limit)
      : limit(limit), device_(device), block_limit_(block_limit) {}

  Storage take(Index bytes);

  // A block over the host's memory. `give_back` is called once no array has it.
  Storage borrow(void* host, Index bytes, std::function<void()> give_back);

  Usage usage();

  const Index limit;

 private:
  void release_spare();

  const cl::Device& device_;
  const Index block_limit_;
  std::mutex lock_;
  std::map<Index, std::vector<cl::Memory>> spare_;  // by size
  Usage usage_;
};

}  // namespace acl::runtime
