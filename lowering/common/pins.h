// Keeps what an executable's plans name in lowering/common/held.h alive for as long as the
// executable.
#pragma once

#include <vector>

#include "lowering/common/held.h"
#include "lowering/common/plan_reader.h"

namespace acl {

// The `held` attribute lists pairs: which input, and the digest of the constant that it is.
using HeldInputs = Words;

inline ffi::Error not_held() {
  return ffi::Error(ffi::ErrorCode::kFailedPrecondition,
                    "acl_jax: this program's packed weights are in the process that lowered it; to "
                    "serialize an executable, lower it with ACL_JAX_EMBED_WEIGHTS=1");
}

// XLA keeps one with each call in an executable.
struct Pins {
  static inline ffi::TypeId id = {};
  std::vector<Held> constants;
};

inline ffi::ErrorOr<std::unique_ptr<Pins>> pin(ffi::Dictionary attributes) {
  auto pins = std::make_unique<Pins>();
  const auto held = attributes.get<HeldInputs>("held");
  for (std::size_t i = 1; held.has_value() && i < held->size(); i += 2) {
    pins->constants.push_back(find_held((*held)[i]));
    if (!pins->constants.back()) return ffi::Unexpected(not_held());
  }
  return pins;
}

// For a handler's first call, in which XLA asks for its metadata. JAX's own registration of types
// comes too late for a handler that was registered before the CPU client existed.
inline XLA_FFI_Error* register_pins(const XLA_FFI_Api* api) {
  static const ffi::TypeInfo info = ffi::MakeTypeInfo<Pins>();
  static XLA_FFI_Error* const failure = ffi::Ffi::RegisterTypeId(api, "acl_pins", &Pins::id, &info);
  return failure;
}

}  // namespace acl
