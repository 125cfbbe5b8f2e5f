#include "lowering/common/stopwatch.h"

namespace acl {

ACL_EXPORT Index acl_take_laps(Lap* target, Index most) { return Stopwatch::take(target, most); }
ACL_EXPORT Index acl_now() { return Stopwatch::now(); }

}  // namespace acl
