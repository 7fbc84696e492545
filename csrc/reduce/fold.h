// The inner loops of the reduction kernels, which are compiled once for each instruction set.
#pragma once

#include <algorithm>
#include <cstddef>

// MPIJAX_INDEPENDENT lets the compiler vectorise the next loop although its output may be one of
// its inputs.
#if defined(__clang__)
#define MPIJAX_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define MPIJAX_INDEPENDENT _Pragma("GCC ivdep")
#endif

// Compile AVX2 and AVX-512 variants on x86-64, except under AddressSanitizer. There the variants
// would triple the build time and only check the same code again.
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__)
#define MPIJAX_ISA_VARIANTS
#endif

namespace mpijax {

// Implements the functions of a Kernel (see kernel.h) for one format and one operator from
// elements.h or summaries.h. With kAverage, the result is divided by the number of operands.
template <class Format, class Op, bool kAverage>
struct Loops {
  using Stored = typename Format::Stored;
  using Wide = typename Format::Wide;

  static Stored result(const Wide& value, [[maybe_unused]] int n) {
    if constexpr (kAverage) {
      return Format::store(value / static_cast<Wide>(n));
    } else {
      return Format::store(value);
    }
  }

  static void fold(void* out, const void* const* sources, int n, std::size_t count) {
    auto* const results = static_cast<Stored*>(out);
    const auto* const first = static_cast<const Stored*>(sources[0]);
    if (n == 2) {
      const auto* const second = static_cast<const Stored*>(sources[1]);
      MPIJAX_INDEPENDENT
      for (std::size_t i = 0; i < count; ++i) {
        results[i] = result(Op::apply(Format::load(first[i]), Format::load(second[i])), 2);
      }
      return;
    }
    // Accumulate in blocks that are small enough to stay in the L1 cache.
    constexpr std::size_t kBlock = 4096 / sizeof(Wide);
    Wide totals[kBlock];
    for (std::size_t start = 0; start < count; start += kBlock) {
      const std::size_t size = std::min(kBlock, count - start);
      widen(totals, first + start, size);
      for (int s = 1; s < n; ++s) {
        const Stored* const next = static_cast<const Stored*>(sources[s]) + start;
        for (std::size_t i = 0; i < size; ++i)
          totals[i] = Op::apply(totals[i], Format::load(next[i]));
      }
      finish(results + start, totals, n, size);
    }
  }

  static void widen(void* partials, const void* in, std::size_t count) {
    for (std::size_t i = 0; i < count; ++i) {
      static_cast<Wide*>(partials)[i] = Format::load(static_cast<const Stored*>(in)[i]);
    }
  }

  static void finish(void* out, const void* partials, int n, std::size_t count) {
    MPIJAX_INDEPENDENT
    for (std::size_t i = 0; i < count; ++i) {
      static_cast<Stored*>(out)[i] = result(static_cast<const Wide*>(partials)[i], n);
    }
  }
};

enum class Isa { kBaseline, kAvx2, kAvx512 };

// Returns the widest instruction set that this build and this processor both support.
inline Isa best_isa() {
#ifdef MPIJAX_ISA_VARIANTS
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) return Isa::kAvx512;
  if (__builtin_cpu_supports("avx2")) return Isa::kAvx2;
#endif
  return Isa::kBaseline;
}

// Compiles kLoop once for each instruction set; best() returns the variant for this processor.
// `flatten` inlines everything that the loop calls into each variant, so no function that the
// variants share is compiled with instructions that the processor may lack.
template <auto kLoop>
struct IsaVariants;

template <class... Args, void (*kLoop)(Args...)>
struct IsaVariants<kLoop> {
  [[gnu::flatten]] static void baseline(Args... args) { kLoop(args...); }
#ifdef MPIJAX_ISA_VARIANTS
  [[gnu::flatten, gnu::target("avx2")]] static void avx2(Args... args) { kLoop(args...); }
  [[gnu::flatten, gnu::target("avx512bw,avx512vl")]] static void avx512(Args... args) {
    kLoop(args...);
  }
#endif

  static auto best() {
#ifdef MPIJAX_ISA_VARIANTS
    if (best_isa() == Isa::kAvx512) return &avx512;
    if (best_isa() == Isa::kAvx2) return &avx2;
#endif
    return &baseline;
  }
};

}  // namespace mpijax
