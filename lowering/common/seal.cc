#include "lowering/common/seal.h"

#include <string_view>

namespace acl {
namespace {

Index this_build = 0;

// FNV-1a. Each step can be undone, so a change to one byte always changes the sum.
class Checksum {
 public:
  void add(const void* data, std::size_t bytes) {
    for (std::size_t i = 0; i < bytes; ++i) {
      sum_ = (sum_ ^ static_cast<const unsigned char*>(data)[i]) * 0x100000001b3;
    }
  }
  Index value() const { return sum_; }

 private:
  std::uint64_t sum_ = 0xcbf29ce484222325;
};

}  // namespace

// backends/abi/seal.py sums the same things in the same order.
ffi::Error check_seal(ffi::Dictionary attributes) {
  return reporting([&] {
    const auto plan = attributes.get<Words>("plan");
    require_intact(plan.has_value() && plan->size() >= kSealWords);
    const Index* seal = plan->end() - kSealWords;
    Checksum sum;
    sum.add(plan->begin(), (plan->size() - 1) * sizeof(Index));
    if (const auto held = attributes.get<Words>("held"); held.has_value()) {
      sum.add(held->begin(), held->size() * sizeof(Index));
    }
    for (const char* name : {"kernels", "shader"}) {
      const auto text = attributes.get<std::string_view>(name);
      if (text.has_value()) sum.add(text->data(), text->size());
    }
    require_intact(seal[1] == sum.value());
    if (seal[0] != this_build) refuse("another build of acl_jax compiled this; compile it again");
  });
}

// For handlers that have nothing else to do when an executable is loaded.
ACL_EXPORT XLA_FFI_Error* acl_check_seal(XLA_FFI_CallFrame* frame) {
  static auto* handler = ffi::Ffi::BindInstantiate().Attrs().To(check_seal).release();
  return handler->Call(frame);
}

ACL_EXPORT Index acl_checksum(const void* data, std::size_t bytes) {
  Checksum sum;
  sum.add(data, bytes);
  return sum.value();
}

ACL_EXPORT void acl_set_build(Index fingerprint) { this_build = fingerprint; }

}  // namespace acl
