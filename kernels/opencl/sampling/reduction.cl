// What the kernels of separable reductions share: how a window of SOURCE values becomes a RESULT.
// A window is reduced along each of its rows, and then over the rows, with a weight for each tap.

#include "image_lanes.cl"

#define SUM 1
#define MAXIMUM 2
#define FIRST_MAXIMUM 3  // gives the sum of the weights of the taps that lead to it, or else zero
#define RESPONSE_NORM 4  // the source, divided by a power of the weighted sum of squares

#define REPEATS_ARE_HARMLESS (REDUCTION == MAXIMUM || REDUCTION == FIRST_MAXIMUM)

// Lanes that are not packed take a load each.
#if PACKED
#define UNPACKED_LOADS
#else
#define UNPACKED_LOADS MANY_LOADS
#endif

DEFINE_LANES(source, STORED(SOURCE))
DEFINE_LANES(result, STORED(RESULT))

// Where an axis's taps are in the table: each output's first tap and number of taps, then the
// weights as [tap][output].
typedef struct {
  long outputs, first, count, weights;
} AxisTaps;

static inline int weight_of(__global const int* table, AxisTaps axis, index_t output, index_t tap) {
  return table[(index_t)axis.weights + tap * (index_t)axis.outputs + output];
}

typedef struct {
  Walk walk;
  long images;
  Strides source, result;
  long shift, lowest, highest;  // how integers are rounded and saturated
  float alpha, beta, kappa;     // of RESPONSE_NORM
} Reduction;

#if INTEGERS
typedef int value_t;
#else
typedef float value_t;
#endif

typedef struct {
  value_t value;
#if REDUCTION == FIRST_MAXIMUM
  int code;
#endif
} Total;

static inline Total nothing(void) {
  Total total = {0};
#if REDUCTION == FIRST_MAXIMUM
  total.value = NAN;  // which no term is, and which every term beats
#elif REDUCTION == MAXIMUM
  total.value = INTEGERS ? (value_t)INT_MIN : (value_t)-INFINITY;
#endif
  return total;
}

static inline Total term_of(STORED(SOURCE) stored) {
  Total term = {WIDEN(SOURCE)(stored)};
#if REDUCTION == FIRST_MAXIMUM
  term.value = fmin(term.value, INFINITY);  // so that a NaN wins
#elif REDUCTION == RESPONSE_NORM
  term.value *= term.value;
#endif
  return term;
}

static inline Total accumulate(Total total, Total term, int weight) {
#if REDUCTION == FIRST_MAXIMUM
  if (!(term.value <= total.value)) total.value = term.value, total.code = term.code + weight;
#elif REDUCTION == MAXIMUM && INTEGERS
  total.value = max(total.value, term.value);
#elif REDUCTION == MAXIMUM
  total.value = max_keeping_nan(total.value, term.value);
#elif INTEGERS
  total.value = (uint)total.value + (uint)term.value * weight;
#else
  total.value = multiply_add(term.value, as_float((uint)weight), total.value);
#endif
  return total;
}

// Of two parts of a window, in either order.
static inline Total merge(Total a, Total b) {
#if REDUCTION == FIRST_MAXIMUM
  return isnan(a.value) || b.value > a.value || (b.value == a.value && b.code < a.code) ? b : a;
#else
  return accumulate(a, b, INTEGERS ? 1 : as_int(1.0f));
#endif
}

#if REDUCTION == RESPONSE_NORM
// With ROOTS, beta is 0.5, 0.75 or 1.
static inline float inverse_power(float base, float beta) {
  if (!ROOTS) return pow(base, -beta);
  const float root = rsqrt(base);
  return beta == 0.5f ? root : root * (beta == 1 ? root : rsqrt(sqrt(base)));
}
#endif

static inline void finish(__global const STORED(SOURCE) * source, __global STORED(RESULT) * result,
                          Reduction plan, Place at, index_t row, const Total* totals) {
  result_t pack;
#if REDUCTION == FIRST_MAXIMUM
  EACH (l, LANES) pack.lane[l] = totals[l].code;
#elif REDUCTION == RESPONSE_NORM
  const source_t own = load_source(source, pixel_at(plan.source, at, row, at.column),
                                   lanes_of(plan.source, at, plan.images));
  EACH (l, LANES) {
    const float factor =
        inverse_power(multiply_add(plan.alpha, totals[l].value, plan.kappa), plan.beta);
    pack.lane[l] = NARROW(RESULT)(WIDEN(SOURCE)(own.lane[l]) * factor);
  }
#elif INTEGERS
  const int shift = plan.shift, lowest = plan.lowest, highest = plan.highest;
  EACH (l, LANES) {
    pack.lane[l] = clamp((totals[l].value + (1 << shift >> 1)) >> shift, lowest, highest);
  }
#else
  EACH (l, LANES) pack.lane[l] = NARROW(RESULT)(totals[l].value);
#endif
  store_result(result, pixel_at(plan.result, at, row, at.column),
               lanes_of(plan.result, at, plan.images), pack);
}
