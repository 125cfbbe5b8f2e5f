// Groups so narrow that several fit one vector, as in a ResNeXt. Lanes are the filters of
// neighbouring groups, and a shuffle hands each lane a channel of its own group.
#pragma once

#include "kernels/cpu/conv/conv.h"
#include "kernels/cpu/simd/look_up.h"

namespace acl {

struct GroupVector {
  Range channels, filters;  // of the whole layer

  GroupVector(const Filter& filter, Index index) {
    const Index begin = index * most_groups(filter);
    const Index end = std::min(begin + most_groups(filter), filter.groups);
    channels = {begin * filter.channels, end * filter.channels};
    filters = {begin * filter.filters, end * filter.filters};
  }

  static Index most_groups(const Filter& filter) {
    return kLanes / std::max(filter.channels, filter.filters);
  }

  static Index count(const Filter& filter) { return ceil_div(filter.groups, most_groups(filter)); }

  // For each filter's lane, the lane of its group's first channel.
  static Ints first_channels(const Filter& filter) {
    Ints lanes = {};
    for (int i = 0; i < most_groups(filter) * filter.filters; ++i)
      lanes[i] = i / int(filter.filters) * filter.channels;
    return lanes;
  }

  // Calls body with a compile-time flag for LanePicker.
  template <class Body>
  ACL_INLINE static void with_nearness(const Filter& filter, const Body& body) {
    const bool is_near = filter.channels == filter.filters && 4 % filter.channels == 0;
    with_constant<kVectorBytes == 16, true>(is_near, body);
  }

  // Calls body(channels, filters) with the lanes in use, which are constants if they are all.
  template <class Body>
  ACL_INLINE void with_lanes(const Body& body) const {
    if (channels.size() == kLanes && filters.size() == kLanes) return body(kLanes, kLanes);
    body(channels.size(), filters.size());
  }
};

}  // namespace acl
