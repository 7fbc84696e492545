// The element formats and binary operators from which the reduction kernels are built. The code
// avoids branches where that lets the compiler vectorise it.
#pragma once

#include <bit>
#include <cmath>
#include <complex>
#include <cstdint>
#include <limits>
#include <numbers>
#include <type_traits>

namespace mpijax {

// A format defines `Stored`, the type of an element in memory, and `Wide`, the type in which
// elements are accumulated. `load` and `store` convert between the two. Plain is the format that
// needs no conversion.
template <class T>
struct Plain {
  using Stored = T;
  using Wide = T;
  static Wide load(Stored value) { return value; }
  static Stored store(Wide value) { return value; }
};

// bfloat16, accumulated as float. `store` rounds to nearest, with ties to even.
struct Bfloat16 {
  using Stored = std::uint16_t;
  using Wide = float;
  static Wide load(Stored bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }
  static Stored store(Wide value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    return static_cast<Stored>(value != value ? 0x7fc0 : nearest_even);
  }
};

// IEEE half precision, accumulated as float. The conversions of subnormal halves use only normal
// floats, because XLA's threads flush subnormal floats to zero.
struct Float16 {
  using Stored = std::uint16_t;
  using Wide = float;
  static constexpr std::uint32_t kRebias = (127 - 15) << 23;

  static Wide load(Stored bits) {
    const std::int32_t magnitude = bits & 0x7fff;
    const auto subnormal = std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
    const std::uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 * kRebias : kRebias);
    const std::uint32_t sign = (bits & 0x8000u) << 16;
    return std::bit_cast<float>(sign | (magnitude < 0x400 ? subnormal : normal));
  }

  static Stored store(Wide value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = bits & 0x7fffffff;
    const float size = std::bit_cast<float>(magnitude);
    // For a subnormal result, adding 0.5 rounds the value to a multiple of 2^-24 and leaves that
    // multiple in the low bits of the float.
    const std::uint32_t subnormal = std::bit_cast<std::uint32_t>(size + 0.5f) - 0x3f000000;
    const std::uint32_t normal = (magnitude - kRebias + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    std::uint32_t half = size < 0x1p-14f ? subnormal : normal;
    half = size >= 0x1p16f ? 0x7c00 : half;
    half = size != size ? 0x7e00 : half;
    return static_cast<Stored>(half | ((bits >> 16) & 0x8000));
  }
};

template <class T>
struct Complex {
  T re, im;
};

// The signed integer type with the size of a float type.
template <class Float>
using BitsOf = std::conditional_t<sizeof(Float) == 4, std::int32_t, std::int64_t>;

// Sum and Prod are applied to signed integers as unsigned integers, so that overflow wraps around.
struct Sum {
  template <class T>
  static T apply(T a, T b) {
    return static_cast<T>(a + b);
  }
};

struct Prod {
  template <class T>
  static T apply(T a, T b) {
    return static_cast<T>(std::common_type_t<T, unsigned>{a} * b);
  }
  // Multiplies complex numbers. The subtraction is written as an addition with a flipped sign bit,
  // because GCC 12 fuses a subtraction next to an addition with their products even under
  // -ffp-contract=off. The results would then differ between ranks in the last bit.
  template <class T>
  static Complex<T> apply(Complex<T> a, Complex<T> b) {
    constexpr auto kSign = std::numeric_limits<BitsOf<T>>::min();
    const T negated = std::bit_cast<T>(std::bit_cast<BitsOf<T>>(a.im * b.im) ^ kSign);
    return {a.re * b.re + negated, a.re * b.im + a.im * b.re};
  }
};

struct And {
  template <class T>
  static T apply(T a, T b) {
    return a & b;
  }
};

struct Or {
  template <class T>
  static T apply(T a, T b) {
    return a | b;
  }
};

struct Xor {
  template <class T>
  static T apply(T a, T b) {
    return a ^ b;
  }
};

// The maximum if kLargest is set, and otherwise the minimum. NaN propagates, and -0.0 is less than
// 0.0.
template <bool kLargest>
struct Extreme {
  template <class T>
  static bool beats(T a, T b) {
    return kLargest ? a > b : a < b;
  }

  // Returns an integer that sorts like the float, with -0.0 below 0.0.
  template <class T>
  static auto key(T value) {
    using Bits = BitsOf<T>;
    const auto bits = std::bit_cast<Bits>(value);
    return bits < 0 ? bits ^ std::numeric_limits<Bits>::max() : bits;
  }

  template <class T>
  static T apply(T a, T b) {
    if constexpr (std::is_floating_point_v<T>) {
      // `one` and `other` differ only for NaN and for zeros of opposite signs. Combining their bits
      // picks the right zero. If either operand is NaN, all bits are set, which is a NaN.
      using Bits = BitsOf<T>;
      const auto one = std::bit_cast<Bits>(beats(a, b) ? a : b);
      const auto other = std::bit_cast<Bits>(beats(b, a) ? b : a);
      return std::bit_cast<T>((kLargest ? one & other : one | other) |
                              -Bits{std::isunordered(a, b)});
    } else {
      return beats(a, b) ? a : b;
    }
  }

  template <class T>
  static Complex<T> apply(Complex<T> a, Complex<T> b) {
    // Compare the real parts, then the imaginary parts, and then the signs of zeros. The first
    // operand that contains a NaN wins.
    const bool by_sign =
        (key(a.re) == key(b.re)) ? beats(key(a.im), key(b.im)) : beats(key(a.re), key(b.re));
    const bool by_real = beats(a.re, b.re), by_imaginary = beats(a.im, b.im);
    const bool a_has_nan = std::isunordered(a.re, a.im), b_has_nan = std::isunordered(b.re, b.im);
    // The operators are bitwise, because branches would keep the loop from being vectorised.
    const bool wins = by_real | ((a.re == b.re) & (by_imaginary | ((a.im == b.im) & by_sign)));
    const bool first = a_has_nan | (!b_has_nan & wins);
    return {first ? a.re : b.re, first ? a.im : b.im};
  }
};

// Computes log(exp(a) + exp(b)) without overflow. A complex result has its phase in [-pi, pi].
struct LogAddExp {
  template <class T>
  static T apply(T a, T b) {
    const T gap = a - b;
    // The gap is NaN if an operand is NaN, or if both are the same infinity.
    if (gap != gap) return a + b;
    return (gap > 0 ? a : b) + std::log1p(std::exp(-std::abs(gap)));
  }

  template <class T>
  static Complex<T> apply(Complex<T> a, Complex<T> b) {
    if (b.re > a.re) std::swap(a, b);
    std::complex<double> sum(a.re, a.im);
    if (b.re != -std::numeric_limits<T>::infinity()) {
      // Test for equality first, because the difference of two equal infinities would be NaN.
      const double gap = a.re == b.re ? 0 : double{b.re} - a.re;
      const auto z = std::exp(std::complex<double>(gap, double{b.im} - a.im));
      const double log_norm = std::norm(z) < 0.25 ? std::log1p(2 * z.real() + std::norm(z))
                                                  : std::log(std::norm(1.0 + z));
      sum += std::complex<double>(log_norm / 2, std::arg(1.0 + z));
    }
    return {static_cast<T>(sum.real()),
            static_cast<T>(std::remainder(sum.imag(), 2 * std::numbers::pi))};
  }
};

}  // namespace mpijax
