// Tells Python which instruction sets this processor and operating system can run.
#include <string_view>

#include "kernels/cpu/base/abi.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

#if defined(__aarch64__)
static bool has_dot_product() {
#if defined(__ARM_FEATURE_DOTPROD)
  return true;
#elif defined(__linux__)
  return getauxval(AT_HWCAP) >> 20 & 1;  // HWCAP_ASIMDDP, which older headers lack
#elif defined(__APPLE__)
  int answer = 0;
  size_t size = sizeof answer;
  return sysctlbyname("hw.optional.arm.FEAT_DotProd", &answer, &size, nullptr, 0) == 0 && answer;
#else
  return false;
#endif
}
#endif

ACL_EXPORT int acl_cpu_has(const char* feature) {
  [[maybe_unused]] const std::string_view name(feature);
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi2");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  if (name == "avx2") return avx2;
  if (name == "avx512") return avx512;
  if (name == "avx512_vbmi") return avx512 && __builtin_cpu_supports("avx512vbmi");
  if (name == "avx512_vnni") return avx512 && __builtin_cpu_supports("avx512vnni");
#if __GNUC__ >= 11 || __clang_major__ >= 12  // as in kernels/cpu/simd/integer_x86.h
  unsigned eax, unused;
  if (name == "avx2_vnni" && __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused))
    return avx2 && (eax >> 4 & 1);
#endif
#elif defined(__aarch64__)
  if (name == "neon") return true;
  if (name == "neon_dotprod") return has_dot_product();
#endif
  return 0;
}
