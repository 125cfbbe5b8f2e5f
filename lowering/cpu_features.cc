// Tells Python which instruction sets this processor and operating system can run.
#include <string_view>

#include "kernels/cpu/abi.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

ACL_EXPORT int acl_cpu_has([[maybe_unused]] const char* feature) {
#if defined(__x86_64__)
  const std::string_view name(feature);
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi2");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  if (name == "avx2") return avx2;
  if (name == "avx512") return avx512;
  if (name == "avx512_vbmi") return avx512 && __builtin_cpu_supports("avx512vbmi");
  if (name == "avx512_vnni") return avx512 && __builtin_cpu_supports("avx512vnni");
#if __GNUC__ >= 11 || __clang_major__ >= 12  // as in kernels/cpu/simd/integer.h
  unsigned eax, unused;
  if (name == "avx2_vnni" && __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused))
    return avx2 && (eax >> 4 & 1);
#endif
#endif
  return 0;
}
