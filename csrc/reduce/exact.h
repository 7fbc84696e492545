// Sums of floats without any rounding, as integers that ranks can add in any order.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace mpijax {

// A whole number of the smallest double, in digits of 32 bits with room for carries. Adding the
// words of up to 2^31 of them adds their values. All zeros is zero.
class ExactSum {
 public:
  // Adds values[0], values[stride] and so on. Subnormals need the default floating-point mode.
  template <class T>
  void add(const T* values, std::size_t count, std::size_t stride);

  // The nearest T, with ties to even.
  template <class T>
  T rounded() const;

 private:
  static constexpr std::size_t kDigits = 68;

  // `head` is a double's sign and exponent, and `units` counts its last places.
  void add_units(std::size_t head, std::uint64_t units);
  void add_bits(std::uint64_t bits);
  void carry();

  std::array<std::int64_t, kDigits> digits_;
  std::int64_t nans_, infinities_[2];
};

}  // namespace mpijax
