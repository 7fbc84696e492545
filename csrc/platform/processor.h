// What differs between processors: the size of a cache line, the hint for spin loops, and the
// vector instruction sets.
#pragma once

#include <cstddef>
#include <string_view>

#include "platform/system.h"

// Loops are compiled for AVX2 and AVX-512 on x86-64, except under AddressSanitizer. There the
// variants would triple the build time and only check the same code again. On Arm, NEON belongs to
// the baseline, and Linux tells whether the processor has SVE too. Apple's processors have no SVE.
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__)
#define MPIJAX_AVX
#elif defined(__aarch64__) && defined(MPIJAX_LINUX)
#define MPIJAX_SVE
#include <sys/auxv.h>
#endif

namespace mpijax::platform {

// Both sizes affect only the speed. Data within kSmallestCacheLine aligned bytes move between cores
// together on every processor. Data that different cores write must be kLargestCacheLine apart, or
// the cores may contend for a line. x86-64 fetches its 64-byte lines in pairs. Among Arm
// processors, Neoverse has lines of 64 bytes, Apple's of 128, and A64FX of 256.
inline constexpr std::size_t kSmallestCacheLine = 64;
#ifdef __x86_64__
inline constexpr std::size_t kLargestCacheLine = 128;
#else
inline constexpr std::size_t kLargestCacheLine = 256;
#endif

// Pauses briefly between two polls of a spin loop.
inline void spin_hint() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  // Arm's `yield` does nothing on a core with one hardware thread, whereas `isb` stalls the core.
  asm volatile("isb" ::: "memory");
#endif
}

enum class Isa { kBaseline, kAvx2, kAvx512, kSve };

// Returns the widest instruction set that this build and this processor both support.
inline Isa best_isa() {
#if defined(MPIJAX_AVX)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) return Isa::kAvx512;
  if (__builtin_cpu_supports("avx2")) return Isa::kAvx2;
#elif defined(MPIJAX_SVE)
  if (getauxval(AT_HWCAP) & HWCAP_SVE) return Isa::kSve;
#endif
  return Isa::kBaseline;
}

inline std::string_view name_of(Isa isa) {
#ifdef __aarch64__
  if (isa == Isa::kBaseline) return "NEON";
#endif
  constexpr std::string_view kNames[] = {"baseline", "AVX2", "AVX-512", "SVE"};
  return kNames[static_cast<int>(isa)];
}

// Compiles kLoop once for each instruction set; best() returns the variant for this processor.
// `flatten` inlines everything that the loop calls into each variant, so no function that the
// variants share is compiled with instructions that the processor may lack.
template <auto kLoop>
struct IsaVariants;

template <class... Args, void (*kLoop)(Args...)>
struct IsaVariants<kLoop> {
  [[gnu::flatten]] static void baseline(Args... args) { kLoop(args...); }
#if defined(MPIJAX_AVX)
  [[gnu::flatten, gnu::target("avx2")]] static void avx2(Args... args) { kLoop(args...); }
  [[gnu::flatten, gnu::target("avx512bw,avx512vl")]] static void avx512(Args... args) {
    kLoop(args...);
  }
#elif defined(MPIJAX_SVE)
  [[gnu::flatten, gnu::target("+sve")]] static void sve(Args... args) { kLoop(args...); }
#endif

  static auto best() {
#if defined(MPIJAX_AVX)
    if (best_isa() == Isa::kAvx512) return &avx512;
    if (best_isa() == Isa::kAvx2) return &avx2;
#elif defined(MPIJAX_SVE)
    if (best_isa() == Isa::kSve) return &sve;
#endif
    return &baseline;
  }
};

}  // namespace mpijax::platform
