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

}  // namespace mpijax
