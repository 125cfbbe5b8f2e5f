// Runs a few convolutions one band of rows at a time, so that what passes between them stays in one
// core's cache. backends/cpu/conv/chain.py writes each band as ordinary plans for the other
// kernels; an item runs one list of such steps on one image.
#include "kernels/cpu/conv/conv.h"

namespace acl {
namespace {

struct ChainPlan {
  Index images, lists, band_bytes;
};

constexpr Index kAbsent = -2;  // in place of one of the call's buffers; -1 is the thread's bands

struct Place {
  Index buffer, offset, image_stride;  // in bytes
};

enum StepKind : Index { kMove, kConv, kDepthwise };

struct Step {
  StepKind kind;
  Index plan;  // its offset in the table; for a move, the bytes that go from input to output
  Place places[kOutput + 1];
};

// Runs a step's items on this thread. With no scratch, it only notes how much they would need.
struct Alone : Context {
  void* scratch = nullptr;
  Index needed = 0;

  explicit Alone(void* const* buffers) : Context{buffers, 1, run_items} {}

  static void run_items(Context& context, Index items, Index bytes, Task task,
                        const void* closure) {
    Alone& self = static_cast<Alone&>(context);
    self.needed = std::max(self.needed, bytes);
    for (Index item = 0; self.scratch && item < items; ++item) task(closure, item, self.scratch);
  }
};

// Buffer 0 is the table: where each list's steps begin and end, the steps, then their plans.
void chain(const ChainPlan& plan, Context& context) {
  static const Kernel* const kernels[] = {nullptr, find_in_library("conv"),
                                          find_in_library("depthwise")};
  const Byte* table = buffer<const Byte>(context, 0);
  const Index* first_step = buffer<const Index>(context, 0);
  const Step* steps = reinterpret_cast<const Step*>(first_step + plan.lists + 1);

  void* none[kOutput + 1] = {};
  Alone sizing(none);
  for (const Step* step = steps; step < steps + first_step[plan.lists]; ++step) {
    if (step->kind == kConv) kernels[kConv]->run(table + step->plan, sizing);
  }
  parallel_for(context, plan.images * plan.lists, plan.band_bytes + sizing.needed,
               [&](Index item, void* bands) {
                 void* buffers[kOutput + 1];
                 Alone alone(buffers);
                 alone.scratch = static_cast<Byte*>(bands) + plan.band_bytes;
                 const Index image = item / plan.lists, list = item % plan.lists;
                 for (const Step* step = steps + first_step[list];
                      step < steps + first_step[list + 1]; ++step) {
                   for (int i = 0; i <= kOutput; ++i) {
                     const Place& place = step->places[i];
                     void* base = place.buffer >= 0 ? context.buffers[place.buffer] : bands;
                     buffers[i] =
                         place.buffer == kAbsent
                             ? nullptr
                             : static_cast<Byte*>(base) + place.offset + image * place.image_stride;
                   }
                   if (step->kind == kMove) {
                     std::memmove(buffers[kOutput], buffers[kInput], step->plan);
                   } else {
                     kernels[step->kind]->run(table + step->plan, alone);
                   }
                 }
               });
}
ACL_KERNEL(chain);

}  // namespace
}  // namespace acl
