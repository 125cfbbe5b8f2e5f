#version 310 es
// pad and fill_border, for any rank and dtype. OpenGL ES stores nothing narrower than 32 bits, so an
// invocation owns one word of the target, and works out where each element in it comes from.

// The most that every ES 3.1 device takes.
#define GROUP_SIZE 128
layout(local_size_x = GROUP_SIZE) in;

const int CONSTANT = 0, REFLECT = 1, SYMMETRIC = 2, EDGE = 3, WRAP = 4;

// The target has `count` positions along an axis, of which the first is at `start` in the source's
// coordinates. Strides count elements, and the target's descend.
struct Axis {
  int count, start, size, target_stride;
  uint source_stride;
};

struct Plan {
  int words, bits, mode, rank;  // wider elements are an axis of 32-bit ones
  uint fill[4];
  uint origin;  // where index zero would lie in `source`; sums with it may wrap around
};

layout(std430, binding = 0) readonly buffer Source { uint source[]; };
layout(std430, binding = 1) buffer Target { uint target[]; };
layout(std430, binding = 2) readonly buffer Parameters {
  Plan plan;
  Axis axes[];
};

// The index that a position outside [0, size) copies.
int source_of(int position, int size) {
  int mode = plan.mode;
  if (mode == EDGE || mode == CONSTANT || size == 1) return position < 0 ? 0 : size - 1;
  int period = mode == WRAP ? size : mode == REFLECT ? 2 * size - 2 : 2 * size;
  // GLSL leaves the remainder of a negative number undefined.
  int phase = position < 0 ? period - 1 - (-1 - position) % period : position % period;
  return phase < size ? phase : period - phase - int(mode == SYMMETRIC);
}

// The target's element at `index`, in the low bits. One in a gap of a view stays as it was.
uint element(int index, uint old) {
  int rest = index, bits = plan.bits;
  uint from = plan.origin;
  bool in_margin = false, in_gap = false;
  for (int a = 0; a < plan.rank; ++a) {
    Axis axis = axes[a];
    int position = rest / axis.target_stride;
    rest -= position * axis.target_stride;
    in_gap = in_gap || position >= axis.count;
    position += axis.start;
    if (position < 0 || position >= axis.size) {
      in_margin = true;
      position = source_of(position, axis.size);
    }
    from += uint(position) * axis.source_stride;
  }
  if (in_gap || rest != 0) return old;
  if (in_margin && plan.mode == CONSTANT) return plan.fill[bits == 32 ? index & 3 : 0];
  uint bit = from * uint(bits);
  return source[bit >> 5] >> (bit & 31u);
}

void main() {
  int word = int(gl_GlobalInvocationID.x), bits = plan.bits;
  if (word >= plan.words) return;
  uint value = target[word];
  int index = word * (32 / bits);
  for (int shift = 0; shift < 32; shift += bits, ++index) {
    uint mask = (0xffffffffu >> (32 - bits)) << shift;
    value = (value & ~mask) | ((element(index, value >> shift) << shift) & mask);
  }
  target[word] = value;
}
