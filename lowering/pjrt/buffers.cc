// The plugin's functions for events and buffers.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "lowering/pjrt/plugin.h"

namespace acl::pjrt {

// The host's memory while the device works on it. JAX keeps it alive until its event is ready.
struct Loan {
  std::mutex lock;
  bool is_over = false;
  std::function<void()> then;
};

namespace {

constexpr Index kWorthBorrowing = 64 << 10, kAlignment = 64;

// By PJRT's number for the dtype. A narrower one takes a byte, as it does in NumPy.
Index element_bytes(int type) {
  constexpr Index kBytes[] = {0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, 2, 8, 16};
  constexpr int kToken = 23;
  return type == kToken ? 0 : type < int(std::size(kBytes)) ? kBytes[type] : 1;
}

std::vector<Index> dense_strides(const std::vector<Index>& shape, Index bytes) {
  std::vector<Index> strides(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; bytes *= shape[axis]) strides[axis] = bytes;
  return strides;
}

// Strides count bytes.
void copy_strided(char* to, const Index* to_strides, const char* from, const Index* from_strides,
                  const Index* shape, size_t rank, Index bytes) {
  while (rank > 0 && (shape[rank - 1] == 1 ||
                      (to_strides[rank - 1] == bytes && from_strides[rank - 1] == bytes))) {
    bytes *= shape[--rank];
  }
  if (rank == 0) return void(std::memcpy(to, from, bytes));
  for (Index i = 0; i < *shape; ++i) {
    copy_strided(to + i * *to_strides, to_strides + 1, from + i * *from_strides, from_strides + 1,
                 shape + 1, rank - 1, bytes);
  }
}

Error* outcome(const runtime::Fence& fence) {
  return attempt([&] { runtime::wait_for(fence); });
}

bool is_ready(Event& event) {
  if (!event.loan) return runtime::has_passed(event.fence);
  const std::lock_guard<std::mutex> guard(event.loan->lock);
  return event.loan->is_over;
}

struct Await : Call {
  Event* event;

  void run() { runtime::wait_for(event->fence); }
};

struct OnReady : Call {
  Event* event;
  void (*callback)(Error*, void*);
  void* data;

  void run() {
    const auto then = [fence = event->fence, callback = callback, data = data] {
      callback(outcome(fence), data);
    };
    if (event->loan) {
      const std::lock_guard<std::mutex> guard(event->loan->lock);
      if (!event->loan->is_over) return void(event->loan->then = then);
    }
    runtime::has_passed(event->fence) ? then() : event->stream->after(event->fence, then);
  }
};

runtime::Storage lend(runtime::Stream& stream, const void* host, Index bytes, Event& returned) {
  const auto loan = returned.loan = std::make_shared<Loan>();
  const auto end = [loan] {
    std::unique_lock<std::mutex> guard(loan->lock);
    loan->is_over = true;
    const std::function<void()> then = std::move(loan->then);
    guard.unlock();
    if (then) then();
  };
  return stream.pool.borrow(const_cast<void*>(host), bytes, [&stream, end] {
    delete attempt([&] { stream.after(stream.mark(), end); });
  });
}

struct Upload : Call {
  Client* own;
  const char* host;
  int type;
  List<Index> shape, strides;
  int semantics;
  Device* device;
  Memory* memory;
  void* layout;
  Event* done;
  Buffer* made;

  void run() {
    constexpr int kMayShare = 2;
    Device* target = memory ? memory->device : device;
    runtime::Stream& stream = target->open();
    auto buffer = std::make_unique<Buffer>(
        target, type, std::vector<Index>(shape.data, shape.data + shape.size), nullptr, nullptr);
    auto event = std::make_unique<Event>();
    const Index bytes = buffer->bytes, size = element_bytes(type);
    const std::vector<Index> dense = dense_strides(buffer->shape, size);
    const Index* given = strides.size ? strides.data : dense.data();
    if (stream.shares_host_memory && semantics == kMayShare && bytes >= kWorthBorrowing &&
        reinterpret_cast<std::uintptr_t>(host) % kAlignment == 0 &&
        std::equal(dense.begin(), dense.end(), given)) {
      buffer->storage = lend(stream, host, bytes, *event);
    } else if (bytes > 0) {
      // Through a copy, so that the caller need not wait for the work that is ahead in the queue.
      const std::shared_ptr<char[]> staged(new char[bytes]);
      copy_strided(staged.get(), dense.data(), host, given, shape.data, shape.size, size);
      buffer->storage = stream.upload(staged.get(), bytes);
      stream.after(buffer->ready = stream.mark(), [staged] {});
    }
    made = buffer.release(), done = event.release();
  }
};

struct Download : Call {
  struct Layout : Call {
    Call tiled;
    List<Index> minor_to_major;
  };

  Buffer* buffer;
  const Layout* layout;
  char* host;
  size_t room;
  Event* done;

  void run() {
    if (!host) return void(room = buffer->bytes);
    runtime::Stream& stream = buffer->device->open();
    require_intact(Index(room) >= buffer->bytes);
    if (layout) {
      const auto [order, rank] = layout->minor_to_major;
      if (!std::is_sorted(order, order + rank, std::greater<>()))
        throw Failure{ffi::ErrorCode::kUnimplemented,
                      "the OpenCL device has only row-major arrays"};
    }
    stream.download(buffer->get(), host, buffer->bytes);
    done = new Event{&stream, stream.mark(), nullptr};
  }
};

Device* device_of(Device* device) { return device; }
Device* device_of(Memory* memory) { return memory->device; }

template <class Target>
struct Copy : Call {
  Buffer* buffer;
  Target* target;
  Buffer* made;

  void run() {
    runtime::Stream &from = buffer->device->open(), &to = device_of(target)->open();
    runtime::Storage storage = buffer->get();
    if (&from == &to) {
      storage = to.copy(storage, buffer->bytes);
    } else {
      std::vector<char> staged(buffer->bytes);
      from.download(storage, staged.data(), buffer->bytes), from.drain();
      storage = to.upload(staged.data(), buffer->bytes), to.drain();
    }
    made = new Buffer(device_of(target), buffer->type, buffer->shape, storage, to.mark());
  }
};

struct Delete : Call {
  Buffer* buffer;

  void run() {
    runtime::Storage dropped;
    const std::lock_guard<std::mutex> guard(buffer->lock);
    buffer->is_deleted = true, dropped.swap(buffer->storage);
  }
};

int type_of(Buffer& buffer) { return buffer.type; }
const auto& shape_of(Buffer& buffer) { return buffer.shape; }
List<size_t> no_axes(Buffer&) { return {nullptr, 0}; }
size_t bytes_of(Buffer& buffer) { return buffer.bytes; }
Device* home_of(Buffer& buffer) { return buffer.device; }
Memory* memory_of(Buffer& buffer) { return &buffer.device->memory; }
const void* identity_of(Buffer& buffer) { return buffer.get().get(); }
Event* ready_event(Buffer& buffer) {
  return new Event{buffer.device->stream, buffer.ready, nullptr};
}

bool is_deleted(Buffer& buffer) {
  const std::lock_guard<std::mutex> guard(buffer.lock);
  return buffer.is_deleted;
}

}  // namespace

Buffer::Buffer(Device* device, int type, std::vector<Index> sizes, runtime::Storage storage,
               runtime::Fence ready)
    : device(device),
      type(type),
      shape(std::move(sizes)),
      bytes(std::accumulate(shape.begin(), shape.end(), element_bytes(type), std::multiplies<>())),
      ready(std::move(ready)),
      storage(std::move(storage)) {}

runtime::Storage Buffer::get(bool donates) {
  const std::lock_guard<std::mutex> guard(lock);
  if (is_deleted)
    throw Failure{ffi::ErrorCode::kInvalidArgument, "the buffer has been deleted or donated"};
  is_deleted = donates;
  return donates ? std::move(storage) : runtime::Storage(storage);
}

void add_buffer_functions(Table& table) {
  table.set<Destroy<Event>>(kEventDestroy);
  table.set<Getter<Event, bool, is_ready>>(kEventIsReady);
  for (Slot slot : {kEventError, kEventAwait}) table.set<Await>(slot);
  table.set<OnReady>(kEventOnReady);

  table.set<Upload>(kClientBufferFromHostBuffer);
  table.set<Download>(kBufferToHostBuffer);
  table.set<Copy<Device>>(kBufferCopyToDevice);
  table.set<Copy<Memory>>(kBufferCopyToMemory);
  table.set<Destroy<Buffer>>(kBufferDestroy);
  table.set<Delete>(kBufferDelete);
  table.set<Getter<Buffer, int, type_of>>(kBufferElementType);
  for (Slot slot : {kBufferDimensions, kBufferUnpaddedDimensions})
    table.set<Getter<Buffer, List<Index>, shape_of>>(slot);
  table.set<Getter<Buffer, List<size_t>, no_axes>>(kBufferDynamicDimensionIndices);
  table.set<Getter<Buffer, size_t, bytes_of>>(kBufferOnDeviceSizeInBytes);
  table.set<Getter<Buffer, Device*, home_of>>(kBufferDevice);
  table.set<Getter<Buffer, Memory*, memory_of>>(kBufferMemory);
  table.set<Getter<Buffer, bool, is_deleted>>(kBufferIsDeleted);
  table.set<Getter<Buffer, bool, constant<Buffer, false>>>(kBufferIsOnCpu);
  table.set<Getter<Buffer, Event*, ready_event>>(kBufferReadyEvent);
  table.set<Getter<Buffer, const void*, identity_of>>(kBufferUnsafePointer);
}

}  // namespace acl::pjrt
