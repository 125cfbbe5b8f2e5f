// Large constants, such as packed weights, that kernels read from here instead of from the program.
// JAX and XLA each keep a copy of a program's constants, which would double what a model costs.
//
// A constant is filed under a digest of its contents, so a plan that names it means the same in
// every process. It lives while Python or a loaded executable holds a reference.
#pragma once

#include <functional>
#include <memory>

#include "kernels/cpu/base/abi.h"

namespace acl {

using Held = std::shared_ptr<void>;

// Null if this process holds no such constant.
Held find_held(Index digest);

// The constant with this digest, which `make` is asked for if there is none. Returns a reference
// for acl_release, or null if `make` did.
Held* hold(Index digest, const std::function<Held()>& make);

}  // namespace acl
