// The records that summarise a rank's samples, and the operators that merge two records. Python
// builds the records along the last axis of an array (see mpijax/_summaries/). Floating-point
// records are merged in double precision or better.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <complex>
#include <cstdint>
#include <limits>

namespace mpijax {

// The format (see elements.h) of a record with kFields fields, which are stored as T and merged as
// WideT.
template <class T, class WideT, std::size_t kFields>
struct Record {
  using Stored = std::array<T, kFields>;
  using Wide = std::array<WideT, kFields>;

  template <class To, class From>
  static To convert(const From& from) {
    To to;
    for (std::size_t i = 0; i < kFields; ++i) to[i] = static_cast<typename To::value_type>(from[i]);
    return to;
  }
  static Wide load(const Stored& record) { return convert<Wide>(record); }
  static Stored store(const Wide& record) { return convert<Stored>(record); }
};

// Adds `more` to `count`. A 64-bit count is stored as two 32-bit words, the low word first, because
// a JAX program may have 64-bit types disabled.
inline void add_count(std::uint32_t* count, const std::uint32_t* more) {
  count[0] += more[0];
  count[1] += more[1] + (count[0] < more[0]);
}

// Adds the counts of two records. In a bounded count, two more words hold a limit. The limit is the
// same on all ranks, so the first record's limit is kept.
struct MergeCounts {
  template <class R>
  static R apply(R a, const R& b) {
    add_count(&a[0], &b[0]);
    return a;
  }
};

// Merges argmax records of eight words: a count (two words), the index of the first largest key
// (two words), and that key (four words). Indices refer to the samples of all ranks concatenated in
// rank order, so the second record's index is offset by the first record's count.
struct MergeFirstMax {
  template <class R>
  static R apply(R a, R b) {
    const bool a_empty = (a[0] | a[1]) == 0;
    const bool b_empty = (b[0] | b[1]) == 0;
    const bool b_larger =
        std::lexicographical_compare(a.begin() + 4, a.end(), b.begin() + 4, b.end());
    add_count(&b[2], &a[0]);
    add_count(&a[0], &b[0]);
    if (!b_empty && (a_empty || b_larger)) std::copy(b.begin() + 2, b.end(), a.begin() + 2);
    return a;
  }
};

// Returns exp(from - to), or 1 if `from` and `to` are the same infinity.
inline double rescale(double from, double to) { return from == to ? 1.0 : std::exp(from - to); }

// Merges logsumexp records. The record (shift, top, rest) represents exp(shift) * (top + rest).
// `top` sums the terms whose exponent equals the shift. Those terms are kept apart from `rest` so
// that log1p can preserve the digits of a tiny `rest`.
struct MergeLogSums {
  template <class R>
  static R apply(R a, R b) {
    if (std::real(b[0]) > std::real(a[0]) || b[0] != b[0]) std::swap(a, b);
    if (a[0] == b[0]) return {a[0], a[1] + b[1], a[2] + b[2]};
    return {a[0], a[1], a[2] + (b[1] + b[2]) * rescale(std::real(b[0]), std::real(a[0]))};
  }
};

// Returns value * 2^exponent. The exponent is an integer, but has type T because it is a field of a
// record.
template <class T>
T scaled(T value, T exponent) {
  using Real = decltype(std::real(value));
  if (exponent == T{}) return value;
  return value * std::ldexp(Real{1}, static_cast<int>(std::real(exponent)));
}

// Adds two records (exponent, value), each of which represents value * 2^exponent. The result has
// the larger exponent, whatever the values are.
struct MergeScaledSums {
  template <class R>
  static R apply(R a, R b) {
    if (std::real(b[0]) > std::real(a[0])) std::swap(a, b);
    // Clamp the difference of the exponents, so that the scale factor does not underflow to zero
    // and turn an infinite value into NaN.
    b[0] = std::max<double>(std::real(b[0] - a[0]), std::numeric_limits<double>::min_exponent);
    return {a[0], a[1] + scaled(b[1], b[0])};
  }
};

// The format of the records of MergeMoments. The six fields are followed in memory by binary
// exponents for the weight and for the second moment, because those two values may lie outside the
// range of T.
template <class T, class WideT>
struct MomentsRecord {
  using Stored = std::array<T, 8>;
  using Wide = std::array<WideT, 6>;

  static Wide load(const Stored& r) {
    return {r[0], r[1], scaled<WideT>(r[2], r[6]), r[3], r[4], scaled<WideT>(r[5], r[7])};
  }

  static Stored store(const Wide& r) {
    const WideT weight = exponent_of(r[2]), moment = exponent_of(r[5]);
    return {T(r[0]),   T(r[1]),  T(scaled(r[2], -weight)),
            T(r[3]),   T(r[4]),  T(scaled(r[5], -moment)),
            T(weight), T(moment)};
  }

  static WideT exponent_of(WideT value) {
    const auto size = std::abs(std::real(value)) + std::abs(std::imag(value));
    return static_cast<decltype(size)>(std::isnormal(size) ? std::ilogb(size) : 0);
  }
};

// Merges weighted means and covariances. The fields of a record are:
// - [0] the weight shift: the weight is in units of exp(weight shift);
// - [1] the value shift: x and y are in units of exp(value shift);
// - [2] the total weight;
// - [3] and [4] the means of x and of y;
// - [5] the mean of (x - mean of x) * conj(y - mean of y).
struct MergeMoments {
  template <class T>
  static T conjugate(T value) {
    return value;
  }
  template <class T>
  static std::complex<T> conjugate(std::complex<T> value) {
    return std::conj(value);
  }

  // Returns the same record, rescaled to the given shifts.
  template <class R, class Real>
  static R in_units(const R& r, Real weight_shift, Real value_shift) {
    const Real weight = rescale(std::real(r[0]), weight_shift);
    const Real value = rescale(std::real(r[1]), value_shift);
    return {weight_shift, value_shift,  r[2] * weight,
            r[3] * value, r[4] * value, r[5] * value * value};
  }

  template <class R>
  static R apply(R a, R b) {
    using Real = decltype(std::real(a[0]));
    if (a[2] == Real{0}) std::swap(a, b);
    if (b[2] == Real{0}) {
      // Propagate NaN even from a record of zero weight, as the local computation on a rank does.
      for (int i : {3, 4, 5}) a[i] += Real{0} * b[i];
      return a;
    }
    const Real weight_shift = std::max(std::real(a[0]), std::real(b[0]));
    const Real value_shift = std::max(std::real(a[1]), std::real(b[1]));
    a = in_units(a, weight_shift, value_shift);
    b = in_units(b, weight_shift, value_shift);
    // Update the record with the larger weight, so that the correction to its means is small.
    if (std::real(b[2]) > std::real(a[2])) std::swap(a, b);
    const Real weight = std::real(a[2]) + std::real(b[2]);
    const Real share = std::real(b[2]) / weight;
    const auto step = [share](auto from, auto to) {
      const bool finite = std::isfinite(std::real(from)) && std::isfinite(std::imag(from));
      return finite ? from + share * (to - from) : from + to;
    };
    const auto between = share * (1 - share) * (b[3] - a[3]) * conjugate(b[4] - a[4]);
    return {a[0], a[1], weight, step(a[3], b[3]), step(a[4], b[4]), step(a[5], b[5]) + between};
  }
};

}  // namespace mpijax
