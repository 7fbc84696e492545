// A floating-point number with the precision of a double and a far wider range.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <complex>
#include <cstdint>

namespace mpijax {

// Represents mantissa * 2^exponent, where the mantissa is a double or a complex double. Sums and
// products neither overflow nor underflow. `long double` is no substitute, because it is only a
// double on Apple's processors, and is emulated in software on other Arm processors.
template <class T>
class Scaled {
 public:
  // Normalises the number, so that the larger part of a finite mantissa is near 1.
  explicit Scaled(T value = {}, int exponent = 0) {
    const double size = std::max(std::abs(std::real(value)), std::abs(std::imag(value)));
    const int own = std::clamp(static_cast<int>(std::bit_cast<std::uint64_t>(size) >> 52) - 1023,
                               -kMaxStep, kMaxStep);
    mantissa_ = value * power_of_two(-own);
    exponent_ = value == T{} ? kExponentOfZero : exponent + own;
  }

  T mantissa() const { return mantissa_; }
  // Returns the binary exponent, which is 0 for zero, infinity and NaN.
  int exponent() const {
    const bool is_finite =
        std::isfinite(std::real(mantissa_)) && std::isfinite(std::imag(mantissa_));
    return is_finite && mantissa_ != T{} ? exponent_ : 0;
  }
  // Returns the number as a plain T, in which it may overflow or underflow.
  T value() const {
    const int first = std::clamp(exponent_, -kMaxStep, kMaxStep);
    return mantissa_ * power_of_two(exponent_ - first) * power_of_two(first);
  }

  friend Scaled operator+(Scaled a, Scaled b) {
    if (b.exponent_ > a.exponent_) std::swap(a, b);
    return Scaled(a.mantissa_ + b.mantissa_ * power_of_two(b.exponent_ - a.exponent_), a.exponent_);
  }
  friend Scaled operator-(Scaled a, Scaled b) {
    b.mantissa_ = -b.mantissa_;
    return a + b;
  }
  // The other operand of a product or a quotient is of the same type, or real.
  template <class U>
  Scaled operator*(const Scaled<U>& other) const {
    return Scaled(mantissa_ * other.mantissa(), exponent() + other.exponent());
  }
  template <class U>
  Scaled operator/(const Scaled<U>& other) const {
    return Scaled(mantissa_ / other.mantissa(), exponent() - other.exponent());
  }

 private:
  // Powers of two up to 2^±kMaxStep are normal doubles.
  static constexpr int kMaxStep = 1022;
  // Zero has the lowest exponent, so that a sum takes the exponent of the other term.
  static constexpr int kExponentOfZero = -(1 << 20);

  // Returns 2^exponent, with the exponent clamped to ±kMaxStep. The result is never zero or
  // infinite, so scaling by it cannot produce NaN.
  static double power_of_two(int exponent) {
    const std::uint64_t biased = std::clamp(exponent, -kMaxStep, kMaxStep) + 1023;
    return std::bit_cast<double>(biased << 52);
  }

  T mantissa_;
  int exponent_;
};

}  // namespace mpijax
