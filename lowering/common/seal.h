// Kernels trust a plan's numbers, so a plan is checked once, when its executable is loaded.
//
// Its last two words are the *seal*: the fingerprint of the build that planned it, and a checksum
// of the call's attributes. This guards against accidents; it does not make a foreign program safe.
#pragma once

#include "lowering/common/plan_reader.h"

namespace acl {

constexpr std::size_t kSealWords = 2;

ffi::Error check_seal(ffi::Dictionary attributes);

}  // namespace acl
