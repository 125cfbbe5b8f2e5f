#include "kernels/cpu/gemm/ending.h"

#include "kernels/cpu/gemm/rounding.h"

namespace acl {

template <int kVectors, int kAddendBytes>
void Ending::run(const Ending& self, float* sums, Pixels pixels, Index count) {
  const Index columns = self.terms_.columns, result = self.result_.begin;
  const Index addend = self.addend_.begin;
  const auto for_each_vector = [&](const auto& body) ACL_LAMBDA {
    ACL_UNROLL
    for (int v = 0; v < kVectors; ++v)
      body(v, v * kLanes, v + 1 < kVectors ? kLanes : columns - v * kLanes);
  };
  const bool gives_bfloat16 = self.terms_.result_type == kBfloat16;
  const auto put = [&, unit = self.unit_](Byte* target, const Floats* values) ACL_LAMBDA {
    for_each_vector([&](int v, Index first, Index lanes) ACL_LAMBDA {
      if (!gives_bfloat16) return store_first(target + first * sizeof(float), values[v], lanes);
      if (v % 2) return;
      const Halves both = round_both(unit, values[v], values[std::min(v + 1, kVectors - 1)]);
      store_first(target + first * sizeof(Bfloat16), both,
                  v + 2 < kVectors ? 2 * kLanes : columns - first);
    });
  };
  const Clamp clamp = self.clamp_;
  const bool needs_pass = self.terms_.activation.needs_pass();
  const bool scales = self.terms_.scales.scale, clamps = self.terms_.activation.function == kClamp;
  const bool has_high = clamp.high[0] < std::numeric_limits<float>::infinity();
  for (Index r = 0; r < count; ++r) {
    Floats values[kVectors];
    const auto update = [&](const auto& map) ACL_LAMBDA {
      for_each_vector([&](int v, Index first, Index lanes)
                          ACL_LAMBDA { values[v] = map(v, first, lanes); });
    };
    update([&](int v, Index first, Index)
               ACL_LAMBDA { return load<Floats>(sums + r * kSumColumns + first) + self.bias_[v]; });
    if (scales) update([&](int v, Index, Index) ACL_LAMBDA { return self.scales_[v](values[v]); });
    if constexpr (kAddendBytes > 0) {
      update([&, row = pixels.addends[r] + addend](int v, Index first, Index lanes) ACL_LAMBDA {
        return values[v] + load_floats(kAddendBytes == 2 ? kBfloat16 : kFloat32, row, first, lanes);
      });
    }
    if (has_high) {
      update([&](int v, Index, Index) ACL_LAMBDA { return clamp(values[v]); });
    } else if (clamps) {
      update([&](int v, Index, Index)
                 ACL_LAMBDA { return clamp.low > values[v] ? clamp.low : values[v]; });
    }
    if (!needs_pass) {
      put(pixels.targets[r] + result, values);
      continue;
    }
    for_each_vector([&](int v, Index, Index)
                        ACL_LAMBDA { store(sums + (r * kVectors + v) * kLanes, values[v]); });
  }
  if (!needs_pass) return;
  if (gives_bfloat16) {
    self.terms_.activation.apply_coarsely(reinterpret_cast<Floats*>(sums), count * kVectors);
  } else {
    self.terms_.activation.apply(sums, count * kVectors * kLanes);
  }
  for (Index r = 0; r < count; ++r)
    put(pixels.targets[r] + result, reinterpret_cast<const Floats*>(sums) + r * kVectors);
}

Ending::Ending(MatrixUnit unit, const Terms& terms)
    : clamp_(terms.activation), terms_(terms), unit_(unit) {
  for_each_vector(terms.columns, [&](Index first, Index lanes) ACL_LAMBDA {
    bias_[first / kLanes] = terms.bias ? load_first<Floats>(terms.bias + first, lanes) : Floats{};
    scales_[first / kLanes] = terms.scales.load(first, lanes);
  });
  const Index addend_bytes = terms.has_addend ? float_bytes(terms.addend_type) : 0;
  const auto span = [&](Index size) {
    return Range{terms.first * size, (terms.first + terms.columns) * size};
  };
  result_ = span(float_bytes(terms.result_type)), addend_ = span(addend_bytes);
  with_constant<1, kSumVectors>(vectors(), [&](auto vectors) {
    with_constant<0, 2>(addend_bytes / 2, [&](auto halves) {
      run_ = run<decltype(vectors)::value, 2 * decltype(halves)::value>;
    });
  });
}

}  // namespace acl
