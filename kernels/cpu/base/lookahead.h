// Fetches memory into the second-level cache before a layer needs it. Tiles jump between rows and
// channels in ways that hardware prefetchers do not follow, although the tensors as a whole are
// consumed in order; so each piece of work fetches, in order, the range that the next will use.
#pragma once

#include "kernels/cpu/base/kernel.h"

namespace acl {

// A tensor that is consumed from start to end. With no bytes, it is not fetched.
struct Stream {
  Index first_byte, bytes;
  Index lead;  // how far past its own share a piece reads, in bytes
};

struct Streams {
  Stream input, output, residual;
};

// Addresses are integers, because they run past the ends of buffers, which a prefetch may do.
struct FetchRange {
  std::uintptr_t next, end;

  bool is_done() const { return next >= end; }

  void fetch(Index lines) {
    for (; lines > 0 && !is_done(); --lines, next += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
    }
  }

  static FetchRange of(const void* data, Index bytes) {
    const auto address = reinterpret_cast<std::uintptr_t>(data);
    return {address, address + bytes};
  }

  // What follows the share of piece number `piece` out of `pieces`.
  static FetchRange after(const void* data, const Stream& stream, Index piece, Index pieces) {
    const Index share = stream.bytes / pieces;
    const auto first = reinterpret_cast<std::uintptr_t>(data) + stream.first_byte + stream.lead +
                       (piece + 1) * share;
    return {first, data ? first + share : first};
  }
};

struct Lookahead {
  FetchRange weights, input, output, residual;

  FetchRange* most_urgent() {
    for (FetchRange* range : {&weights, &input, &residual, &output}) {
      if (!range->is_done()) return range;
    }
    return nullptr;
  }
};

}  // namespace acl
