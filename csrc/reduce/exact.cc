#include "reduce/exact.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

namespace mpijax {
namespace {

__extension__ using Wide = unsigned __int128;

constexpr int kFractionBits = 52, kLowestExponent = -1074;
constexpr std::size_t kExponents = 0x7ff, kHeads = 0x1000;
constexpr std::uint64_t kLeadingOne = std::uint64_t{1} << kFractionBits;
constexpr std::uint64_t kFull = std::uint64_t{1} << 63;

bool is_finite(std::size_t head) { return (head & kExponents) != kExponents; }

std::uint64_t units_of(std::uint64_t bits) {
  const bool is_normal = bits & kExponents << kFractionBits;
  return (bits & (kLeadingOne - 1)) | std::uint64_t{is_normal} << kFractionBits;
}

}  // namespace

void ExactSum::add_units(std::size_t head, std::uint64_t units) {
  const std::size_t place = std::max<std::size_t>(head & kExponents, 1) - 1;
  const std::int64_t sign = head > kExponents ? -1 : 1;
  const Wide shifted = Wide{units} << place % 32;
  for (std::size_t i = 0; i < 3; ++i)
    digits_[place / 32 + i] += sign * static_cast<std::uint32_t>(shifted >> 32 * i);
}

void ExactSum::add_bits(std::uint64_t bits) {
  const std::size_t head = bits >> kFractionBits;
  if (is_finite(head)) return add_units(head, units_of(bits));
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
  if (count < kHeads / 2) {
    for (std::size_t i = 0; i < count; ++i) add_bits(bits_at(i));
    return carry();
  }
  // Values of one sign and exponent add as plain integers, in a bin that is emptied when it is
  // full (Neal, 2015). The bins of infinities and NaNs always are.
  std::array<std::uint64_t, kHeads> bins{};
  bins[kExponents] = bins[kHeads - 1] = kFull;
#pragma GCC unroll 4
  for (std::size_t i = 0; i < count; ++i) {
    const std::uint64_t bits = bits_at(i), head = bits >> kFractionBits;
    const std::uint64_t total = bins[head] + units_of(bits);
    if (total < kFull) [[likely]] {
      bins[head] = total;
    } else if (is_finite(head)) {
      add_units(head, total);
      bins[head] = 0;
    } else {
      add_bits(bits);
    }
  }
  for (std::size_t head = 0; head < kHeads; ++head) {
    if (bins[head] != 0 && is_finite(head)) add_units(head, bins[head]);
  }
  carry();
}

template <class T>
T ExactSum::rounded() const {
  using Limits = std::numeric_limits<T>;
  if (nans_ || (infinities_[0] && infinities_[1])) return Limits::quiet_NaN();
  if (infinities_[0] || infinities_[1])
    return infinities_[0] ? Limits::infinity() : -Limits::infinity();

  ExactSum size = *this;
  size.carry();
  const bool is_negative = size.digits_.back() < 0;
  if (is_negative) {
    for (std::int64_t& digit : size.digits_) digit = -digit;
    size.carry();
  }
  const auto& digits = size.digits_;
  int top = kDigits - 1;
  while (top > 2 && digits[top] == 0) --top;
  if (digits[top] >> 32) return is_negative ? -Limits::infinity() : Limits::infinity();

  // The leading three digits hold every bit that is kept, and the last says if more follow.
  Wide leading = 0;
  for (int i = top; i > top - 3; --i) leading = leading << 32 | static_cast<Wide>(digits[i]);
  leading = leading << 1 | std::any_of(&digits[0], &digits[top - 2], [](auto d) { return d != 0; });
  const int exponent = kLowestExponent + 32 * (top - 2) - 1;
  const auto high = static_cast<std::uint64_t>(leading >> 64);
  const auto width = static_cast<int>(high ? 64 + std::bit_width(high)
                                           : std::bit_width(static_cast<std::uint64_t>(leading)));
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
