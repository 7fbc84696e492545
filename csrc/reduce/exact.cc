// Adds floats into an ExactSum, and rounds an ExactSum back to a float.
#include "reduce/exact.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

namespace mpijax {
namespace {

__extension__ using Wide = unsigned __int128;

constexpr int kFractionBits = 52, kLowestExponent = -1074;
// A double has 11 exponent bits. There is one bin for each combination of sign and exponent.
constexpr std::size_t kExponentMask = 0x7ff, kBins = 0x1000;
constexpr std::uint64_t kLeadingOne = std::uint64_t{1} << kFractionBits;
// A bin is flushed when it reaches this value, before another addition could overflow it.
constexpr std::uint64_t kFull = std::uint64_t{1} << 63;

bool is_finite(std::size_t sign_exponent) {
  return (sign_exponent & kExponentMask) != kExponentMask;
}

// Returns the significand of a double as an integer, including the implicit leading bit.
std::uint64_t significand_of(std::uint64_t bits) {
  const bool is_normal = bits & kExponentMask << kFractionBits;
  return (bits & (kLeadingOne - 1)) | std::uint64_t{is_normal} << kFractionBits;
}

}  // namespace

void ExactSum::add_significand(std::size_t sign_exponent, std::uint64_t significand) {
  const std::size_t place = std::max<std::size_t>(sign_exponent & kExponentMask, 1) - 1;
  const std::int64_t sign = sign_exponent > kExponentMask ? -1 : 1;
  const Wide shifted = Wide{significand} << place % 32;
  for (std::size_t i = 0; i < 3; ++i)
    digits_[place / 32 + i] += sign * static_cast<std::uint32_t>(shifted >> 32 * i);
}

void ExactSum::add_bits(std::uint64_t bits) {
  const std::size_t sign_exponent = bits >> kFractionBits;
  if (is_finite(sign_exponent)) return add_significand(sign_exponent, significand_of(bits));
  (bits & (kLeadingOne - 1) ? nans_ : infinities_[bits >> 63]) = 1;
}

void ExactSum::carry() {
  for (std::size_t i = 0; i + 1 < kDigits; ++i) {
    digits_[i + 1] += digits_[i] >> 32;
    digits_[i] &= 0xffffffff;
  }
}

template <class T>
void ExactSum::add(const T* values, std::size_t count, std::size_t stride) {
  const auto bits_at = [&](std::size_t i) {
    return std::bit_cast<std::uint64_t>(static_cast<double>(values[i * stride]));
  };
  // Add a short array directly, because clearing and scanning the bins would cost more than it
  // saves.
  if (count < kBins / 2) {
    for (std::size_t i = 0; i < count; ++i) add_bits(bits_at(i));
    return carry();
  }
  // Values with the same sign and exponent are added as plain integers in one bin, which is flushed
  // into the digits when it is full (Neal, 2015). The bins for infinities and NaNs are always full,
  // so the fast path needs no separate test for those values.
  std::array<std::uint64_t, kBins> bins{};
  bins[kExponentMask] = bins[kBins - 1] = kFull;
#pragma GCC unroll 4
  for (std::size_t i = 0; i < count; ++i) {
    const std::uint64_t bits = bits_at(i), sign_exponent = bits >> kFractionBits;
    const std::uint64_t total = bins[sign_exponent] + significand_of(bits);
    if (total < kFull) [[likely]] {
      bins[sign_exponent] = total;
    } else if (is_finite(sign_exponent)) {
      add_significand(sign_exponent, total);
      bins[sign_exponent] = 0;
    } else {
      add_bits(bits);
    }
  }
  for (std::size_t sign_exponent = 0; sign_exponent < kBins; ++sign_exponent) {
    if (bins[sign_exponent] != 0 && is_finite(sign_exponent))
      add_significand(sign_exponent, bins[sign_exponent]);
  }
  carry();
}

template <class T>
T ExactSum::rounded() const {
  using Limits = std::numeric_limits<T>;
  if (nans_ || (infinities_[0] && infinities_[1])) return Limits::quiet_NaN();
  if (infinities_[0] || infinities_[1])
    return infinities_[0] ? Limits::infinity() : -Limits::infinity();

  ExactSum magnitude = *this;
  magnitude.carry();
  const bool is_negative = magnitude.digits_.back() < 0;
  if (is_negative) {
    for (std::int64_t& digit : magnitude.digits_) digit = -digit;
    magnitude.carry();
  }
  const auto& digits = magnitude.digits_;
  int top = kDigits - 1;
  while (top > 2 && digits[top] == 0) --top;
  if (digits[top] >> 32) return is_negative ? -Limits::infinity() : Limits::infinity();

  // The three leading digits hold every bit of the result. One more bit, the sticky bit, records
  // whether any lower digit is nonzero, which decides ties.
  Wide leading = 0;
  for (int i = top; i > top - 3; --i) leading = leading << 32 | static_cast<Wide>(digits[i]);
  leading = leading << 1 | std::any_of(&digits[0], &digits[top - 2], [](auto d) { return d != 0; });
  const int exponent = kLowestExponent + 32 * (top - 2) - 1;
  const auto high = static_cast<std::uint64_t>(leading >> 64);
  const auto width = static_cast<int>(high ? 64 + std::bit_width(high)
                                           : std::bit_width(static_cast<std::uint64_t>(leading)));
  // Round off the bits that T cannot hold. A subnormal result holds fewer bits.
  const int dropped = std::max(width, Limits::min_exponent - exponent) - Limits::digits;
  if (dropped > width) return 0;
  const Wide half = Wide{1} << (dropped - 1);
  const auto kept =
      static_cast<std::uint64_t>((leading + half - 1 + (leading >> dropped & 1)) >> dropped);
  return std::ldexp(is_negative ? -static_cast<T>(kept) : static_cast<T>(kept), exponent + dropped);
}

template void ExactSum::add(const float*, std::size_t, std::size_t);
template void ExactSum::add(const double*, std::size_t, std::size_t);
template float ExactSum::rounded() const;
template double ExactSum::rounded() const;

}  // namespace mpijax
