// The custom call that runs a compute shader over pieces of XLA's host buffers. The call carries
// the shader's source, so a compiled program runs in any process.
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/cpu/base/abi.h"
#include "lowering/common/pages.h"
#include "lowering/common/plan_reader.h"
#include "lowering/gles/driver.h"
#include "xla/ffi/api/ffi.h"

namespace acl::gles {
namespace {

enum Binding : Name { kSource, kTarget, kPlan };

struct Range {
  char* host;
  Bytes bytes;
};

Range read_range(PlanReader& plan, const ffi::AnyBuffer& buffer) {
  const Index start = plan.word(), bytes = plan.word();
  require_intact(start >= 0 && bytes >= 0 && bytes <= Index(buffer.size_bytes()) - start);
  return {static_cast<char*>(buffer.untyped_data()) + start, bytes};
}

// The device's copy of a range, rounded up to whole words.
class Storage {
 public:
  Storage(Binding binding, Range range) : binding_(binding), range_(range) {
    api.create_buffers(1, &name_);
  }
  Storage(const Storage&) = delete;
  ~Storage() {
    api.bind_buffer(kStorageBuffer, binding_, 0);
    api.delete_buffers(1, &name_);
  }

  void allocate(bool uploads) {
    api.bind_buffer(kStorageBuffer, binding_, name_);
    api.allocate(kStorageBuffer, range_.bytes ? (range_.bytes + 3) / 4 * 4 : 4, nullptr,
                 kStreamCopy);
    check("allocating a buffer");
    if (uploads) api.write(kStorageBuffer, 0, range_.bytes, range_.host);
    check("uploading");
  }

  void download() {
    api.barrier(kBufferUpdateBarrierBit);
    api.bind_buffer(kStorageBuffer, binding_, name_);
    const void* mapped = api.map(kStorageBuffer, 0, range_.bytes, kMapReadBit);
    check("downloading");
    if (mapped) std::memcpy(range_.host, mapped, range_.bytes);
    if (!mapped || !api.unmap(kStorageBuffer)) {
      throw Failure{ffi::ErrorCode::kInternal, "the OpenGL ES device lost a buffer"};
    }
  }

 private:
  Binding binding_;
  Range range_;
  Name name_ = 0;
};

// Reads one of the launches that backends/gles/launch.py wrote.
void launch(PlanReader& plan, const ffi::AnyBuffer& input, const ffi::AnyBuffer& output) {
  Storage source(kSource, read_range(plan, input));
  Storage target(kTarget, read_range(plan, output));
  const Index has_gaps = plan.word(), groups = plan.word();
  const Words words = plan.list();
  std::vector<Index> copy(words.begin(), words.end());
  Storage fields(kPlan, {reinterpret_cast<char*>(copy.data()), Bytes(copy.size() * sizeof(Index))});
  source.allocate(true);
  target.allocate(has_gaps);
  fields.allocate(true);
  api.dispatch(groups, 1, 1);
  check("launching");
  target.download();
}

// A second argument is the parent that the result replaces, and is reached through the result.
ffi::Error run(ffi::AnyBuffer input, ffi::RemainingArgs, ffi::Result<ffi::AnyBuffer> output,
               std::string_view shader, Words words) {
  return reporting([&] {
    PlanReader plan(words);
    ask_for_huge_pages(output->untyped_data(), output->size_bytes());
    on_device(plan.word(), [&](Device& device) {
      api.use_program(program(device, shader));
      for (Index launches = plan.word(); launches > 0; --launches) launch(plan, input, *output);
    });
  });
}

// For Python: null, or a message that lasts until this thread's next failure.
template <class Function>
const char* failure_of(Function function) {
  thread_local std::string message;
  try {
    function();
    return nullptr;
  } catch (const Failure& failure) {
    return (message = failure.message).c_str();
  } catch (const std::bad_alloc&) {
    return "the host is out of memory";
  }
}

}  // namespace

ACL_EXPORT XLA_FFI_Error* acl_gles_handler(XLA_FFI_CallFrame* frame) {
  static auto* handler = ffi::Ffi::Bind()
                             .Arg<ffi::AnyBuffer>()
                             .RemainingArgs()
                             .Ret<ffi::AnyBuffer>()
                             .Attr<std::string_view>("shader")
                             .Attr<Words>("plan")
                             .To(run)
                             .release();
  return handler->Call(frame);
}

struct Description {
  const char* name;
  Index is_software, largest_buffer, most_groups;
};

// Leaves `description` as it is for an index past the last device.
ACL_EXPORT const char* acl_gles_describe(int index, Description* description) {
  return failure_of([=] {
    if (index >= int(devices().size())) return;
    const Device& found = devices()[index];
    *description = {found.name.c_str(), found.is_software, found.largest_buffer, found.most_groups};
  });
}

ACL_EXPORT const char* acl_gles_build(int index, const char* shader) {
  return failure_of([=] { on_device(index, [=](Device& device) { program(device, shader); }); });
}

}  // namespace acl::gles
