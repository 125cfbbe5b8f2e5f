// A job is what one custom call runs: a list of stages, each over before the next begins. Most
// stages are one launch that is spread over the threads. A *banded* stage has several lists of
// launches instead, and one thread runs a whole list on one image, so that what passes between its
// launches stays in that core's cache.
//
// backends/cpu/encoding.py writes a job as a JobHeader, then an array each of Memory, Stage,
// LaunchList, LaunchEntry and Place, then the kernels' plans.
#pragma once

#include "kernels/cpu/base/abi.h"

namespace acl {

struct JobHeader {
  Index isa;
  Index tag;       // under which it notes the times of its stages, or zero
  Index in_place;  // a bit for each of the first 63 results that shares an argument's buffer
  Index memories, stages, lists, launches, places;  // the lengths of the arrays
};

enum Owner : Index { kArgument, kResult, kHeld };

// A tensor, a table or a temporary: part of one of XLA's buffers, or of a held constant.
struct Memory {
  Owner owner;
  Index number;         // among the owners of its kind
  Index offset, bytes;  // within the owner
};

struct Stage {
  Index first_list, lists;
  Index images;      // zero unless it is banded
  Index band_bytes;  // of a thread's own memory, for what passes between the launches of a list
};

struct LaunchList {
  Index first_launch, launches;
};

struct LaunchEntry {
  Index kernel;  // its place in the library, by the order of the names
  Index first_place, places;
  Index plan_offset, plan_bytes;  // among the plans
};

// Where one of a kernel's buffers starts.
enum PlaceKind : Index { kNull, kInMemory, kInBands };

struct Place {
  PlaceKind kind;
  Index memory;
  Index offset, image_stride;  // in bytes
};

constexpr Index kMostPlaces = 32;

}  // namespace acl
