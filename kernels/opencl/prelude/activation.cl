// The activations that kernels apply to their results. ACTIVATION names one.

enum { CLAMP, LEAKY_RELU, HARD_SWISH, SWISH, LOGISTIC, GELU, GELU_TANH };

static inline float logistic(float value) { return 1 / (1 + exp(-value)); }

// Comparisons, unlike fmin and fmax, keep a NaN.
static inline float clip(float value, float low, float high) {
  return value <= low ? low : value >= high ? high : value;
}

static inline float activate(float v, float low, float high, float factor) {
  switch (ACTIVATION) {
    case LEAKY_RELU:
      return v >= 0 ? v : factor * v;
    case HARD_SWISH:
      return v * clip((v + 3) * (1 / 6.0f), 0, 1);
    case SWISH:
      return v * logistic(factor * v);
    case LOGISTIC:
      return logistic(v);
    case GELU:
      return 0.5f * v * erfc(v * -0.70710678f);
    case GELU_TANH:
      return v * logistic(v * multiply_add(v * v, 0.0713548163f, 1.59576912f));
    default:
      return clip(v, low, high);
  }
}
