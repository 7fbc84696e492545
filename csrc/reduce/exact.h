// Sums floats without rounding. The sums are integers, so ranks can add them in any order and get
// the same bits.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace mpijax {

// A fixed-point accumulator that holds any sum of doubles exactly.
//
// The sum is an integer multiple of the smallest subnormal double, 2^-1074. It is stored as 32-bit
// digits in 64-bit words, which leaves room for carries. Up to 2^31 accumulators can therefore be
// added word by word, as an allreduce of int64 does. An accumulator whose bytes are all zero
// represents zero.
class ExactSum {
 public:
  // Adds `count` values: values[0], values[stride] and so on. Subnormal values are added correctly
  // only in the default floating-point mode, which does not flush them to zero.
  template <class T>
  void add(const T* values, std::size_t count, std::size_t stride);

  // Returns the sum rounded to the nearest T, with ties to even.
  template <class T>
  T rounded() const;

 private:
  static constexpr std::size_t kDigits = 68;

  // Adds a significand, or a sum of significands, at the position that `sign_exponent` selects.
  // `sign_exponent` is the top 12 bits of a double.
  void add_significand(std::size_t sign_exponent, std::uint64_t significand);
  // Adds one double, given as its bit pattern.
  void add_bits(std::uint64_t bits);
  // Propagates the carries, so that every digit but the last fits in 32 bits.
  void carry();

  std::array<std::int64_t, kDigits> digits_;  // The least significant digit comes first.
  // These words are nonzero if a NaN, +inf or -inf was added.
  std::int64_t nans_, infinities_[2];
};

}  // namespace mpijax
