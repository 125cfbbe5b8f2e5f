// Groups so small that several fit one vector, as in a ResNeXt. Lanes are the filters of
// neighbouring groups, and a shuffle hands each lane a channel of its own group.
#pragma once

#include "kernels/cpu/conv/conv.h"
#include "kernels/cpu/simd/look_up.h"

namespace acl {

struct GroupVector {
  Range channels, filters;  // of the whole layer

  GroupVector(const FilterBank& bank, Index index) {
    const Index begin = index * most_groups(bank);
    const Index end = std::min(begin + most_groups(bank), bank.groups);
    channels = {begin * bank.channels, end * bank.channels};
    filters = {begin * bank.filters, end * bank.filters};
  }

  static Index most_groups(const FilterBank& bank) {
    return kLanes / std::max(bank.channels, bank.filters);
  }

  static Index count(const FilterBank& bank) { return ceil_div(bank.groups, most_groups(bank)); }

  // For each filter's lane, the lane of its group's first channel.
  static Ints first_channels(const FilterBank& bank) {
    Ints lanes = {};
    for (int i = 0; i < most_groups(bank) * bank.filters; ++i)
      lanes[i] = i / int(bank.filters) * bank.channels;
    return lanes;
  }

  // Calls body with a compile-time flag for LanePicker.
  template <class Body>
  ACL_INLINE static void with_nearness(const FilterBank& bank, const Body& body) {
    const bool is_near = bank.channels == bank.filters && 4 % bank.channels == 0;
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
