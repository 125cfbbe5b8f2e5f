// Tells Python which instruction sets this processor and operating system can run.
#include <string_view>

#include "kernels/cpu/base/abi.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

#if defined(__x86_64__)
// As in kernels/cpu/simd/integer_x86.h and kernels/cpu/gemm/amx.h.
#if __GNUC__ >= 11 || __clang_major__ >= 12
constexpr bool kIsCompilerRecent = true;
#else
constexpr bool kIsCompilerRecent = false;
#endif

struct Leaf {
  unsigned eax, ebx, ecx, edx;
};

static Leaf extended_features(unsigned subleaf) {
  Leaf leaf = {};
  __get_cpuid_count(7, subleaf, &leaf.eax, &leaf.ebx, &leaf.ecx, &leaf.edx);
  return leaf;
}

// Linux gives a process the tile registers only when asked, since they enlarge its signal frames.
static bool may_use_tiles() {
#if defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  static const bool granted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return granted;
#else
  return false;
#endif
}
#elif defined(__aarch64__)
// By Linux's bit in the first or second word of capabilities, or by Apple's name.
static bool has_extension([[maybe_unused]] int word, [[maybe_unused]] int bit,
                          [[maybe_unused]] const char* name) {
#if defined(__linux__)
  return getauxval(word == 1 ? AT_HWCAP : AT_HWCAP2) >> bit & 1;
#elif defined(__APPLE__)
  int answer = 0;
  size_t size = sizeof answer;
  return sysctlbyname(name, &answer, &size, nullptr, 0) == 0 && answer;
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
  if (name == "avx2_vnni") return avx2 && kIsCompilerRecent && extended_features(1).eax >> 4 & 1;
  const bool bf16 = avx512 && extended_features(1).eax >> 5 & 1;
  constexpr unsigned kAmx = 1 << 22 | 1 << 24 | 1 << 25;  // bfloat16, the registers, and int8
  const bool amx = bf16 && (extended_features(0).edx & kAmx) == kAmx;
  if (name == "recent_compiler") return kIsCompilerRecent;
  if (name == "avx512_bf16") return bf16 && kIsCompilerRecent;
  if (name == "avx512_amx_hardware") return amx;
  if (name == "avx512_amx") return amx && kIsCompilerRecent && may_use_tiles();
#elif defined(__aarch64__)
  if (name == "neon") return true;
  if (name == "neon_dotprod") return has_extension(1, 20, "hw.optional.arm.FEAT_DotProd");
  if (name == "neon_i8mm") return has_extension(2, 13, "hw.optional.arm.FEAT_I8MM");
  if (name == "neon_bf16") return has_extension(2, 14, "hw.optional.arm.FEAT_BF16");
#endif
  return 0;
}
