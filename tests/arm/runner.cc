// Runs an AArch64 kernel library for tests/arm/emulator.py, over standard input and output.
//
// It first prints two lines: the library's traits and the processor's, then the kernels' names.
// Each request is a series of lists, and each list is an int64 count and that many values:
//   a job's words; for each of its memories, whether it is written; then the bytes of each.
// The answer is the bytes of the memories that are written.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <thread>
#include <vector>

#include "lowering/cpu/job.h"

namespace {

using acl::Index;

constexpr int kThreads = 2;

void require(bool condition, const char* complaint) {
  if (condition) return;
  std::fprintf(stderr, "runner: %s\n", complaint);
  std::exit(1);
}

template <class Function>
Function* find(const char* path, const char* name) {
  void* library = dlopen(path, RTLD_NOW);
  void* function = library ? dlsym(library, name) : nullptr;
  require(function, dlerror());
  return reinterpret_cast<Function*>(function);
}

void receive(void* target, std::size_t bytes) {
  if (std::fread(target, 1, bytes, stdin) != bytes) std::exit(0);
}

Index receive_count() {
  Index count;
  receive(&count, sizeof count);
  return count;
}

template <class List>
List receive_list() {
  List list(receive_count(), 0);
  receive(list.data(), list.size() * sizeof list[0]);
  return list;
}

// Ends just before a page that cannot be touched, so that an access past its end is a crash.
class Block {
 public:
  explicit Block(bool is_written) : is_written_(is_written), bytes_(receive_count()) {
    const std::size_t page = sysconf(_SC_PAGESIZE), usable = (bytes_ / page + 1) * page;
    mapped_ = usable + page;
    base_ = mmap(nullptr, mapped_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(base_ != MAP_FAILED, "no memory for a buffer");
    mprotect(base_, usable, PROT_READ | PROT_WRITE);
    data_ = static_cast<char*>(base_) + usable - bytes_;
    receive(data_, bytes_);
    if (!is_written) mprotect(base_, usable, PROT_READ);
  }
  Block(const Block&) = delete;
  ~Block() { munmap(base_, mapped_); }

  void* data() const { return data_; }

  void answer() const {
    if (is_written_) std::fwrite(data_, 1, bytes_, stdout);
  }

 private:
  bool is_written_;
  std::size_t bytes_, mapped_;
  void *base_, *data_;
};

void serve(const acl::Library& library) {
  const auto words = receive_list<std::vector<Index>>();
  std::deque<Block> blocks;
  std::vector<void*> addresses;
  for (const Index is_written : receive_list<std::vector<Index>>())
    addresses.push_back(blocks.emplace_back(is_written).data());

  const acl::CpuJob job(words.data());
  require(job.suits(library), "a kernel is missing, or its plan has another size");
  std::vector<std::thread> helpers;
  acl::Scheduler scheduler(nullptr, kThreads,
                           [&](std::function<void()> task) { helpers.emplace_back(task); });
  const bool ran = job.run(library, addresses.data(), scheduler);
  for (std::thread& helper : helpers) helper.join();
  require(ran, "no memory for scratch");
  for (const Block& block : blocks) block.answer();
}

}  // namespace

int main(int count, char** arguments) {
  require(count == 3, "usage: runner KERNEL_LIBRARY LOWERING_LIBRARY");
  const acl::Library kernels =
      acl::sort_kernels(find<const acl::Kernel*()>(arguments[1], "acl_kernels")());
  std::printf("%d %d", find<int()>(arguments[1], "acl_vector_bytes")(),
              find<int()>(arguments[1], "acl_vector_registers")());
  const auto cpu_has = find<int(const char*)>(arguments[2], "acl_cpu_has");
  for (const char* feature : {"neon", "neon_dotprod", "neon_i8mm", "neon_bf16", "avx2", "avx512"}) {
    if (cpu_has(feature)) std::printf(" %s", feature);
  }
  std::printf("\n");
  for (const auto* kernel : kernels) std::printf("%s ", kernel->name);
  std::printf("\n");
  while (std::fflush(stdout) == 0) serve(kernels);
}
