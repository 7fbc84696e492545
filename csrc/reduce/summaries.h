// The records that summarise a rank's samples, and the operators that merge two records. Python
// builds the records along the last axis of an array (see mpijax/_summaries/). Floating-point
// records are merged in double precision.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <complex>
#include <cstdint>
#include <limits>

#include "reduce/scaled.h"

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

// Adds two records (exponent, value), each of which represents value * 2^exponent. The result has
// the larger exponent, whatever the values are.
struct MergeScaledSums {
  template <class R>
  static R apply(R a, R b) {
    if (std::real(b[0]) > std::real(a[0])) std::swap(a, b);
    // Clamp the difference of the exponents, so that the scale factor does not underflow to zero
    // and turn an infinite value into NaN.
    const double difference =
        std::max<double>(std::real(b[0] - a[0]), std::numeric_limits<double>::min_exponent);
    return {a[0], a[1] + b[1] * std::ldexp(1.0, static_cast<int>(difference))};
  }
};

// A weighted mean and covariance. T is a double or a complex double.
template <class T>
struct Moments {
  double weight_shift;  // The weight is in units of exp(weight_shift).
  double value_shift;   // The values x and y are in units of exp(value_shift).
  Scaled<double> weight;
  T mean_x, mean_y;
  Scaled<T> covariance;  // The mean of (x - mean_x) * conj(y - mean_y).
};

// The format in which Moments<WideT> is stored as eight fields of type T. The weight and the
// covariance may lie outside the range of T. Their mantissas are therefore stored in their places,
// and their binary exponents in the last two fields.
template <class T, class WideT>
struct MomentsRecord {
  using Stored = std::array<T, 8>;
  using Wide = Moments<WideT>;

  static Wide load(const Stored& r) {
    const auto exponent = [&](int field) { return static_cast<int>(std::real(r[field])); };
    return {std::real(r[0]),
            std::real(r[1]),
            Scaled<double>(std::real(r[2]), exponent(6)),
            r[3],
            r[4],
            Scaled<WideT>(r[5], exponent(7))};
  }

  static Stored store(const Wide& m) {
    return {T(m.weight_shift),
            T(m.value_shift),
            T(m.weight.mantissa()),
            T(m.mean_x),
            T(m.mean_y),
            T(m.covariance.mantissa()),
            T(m.weight.exponent()),
            T(m.covariance.exponent())};
  }
};

// Merges the moments of two sets of samples.
struct MergeMoments {
  using Real = Scaled<double>;

  static Real conjugate(Real value) { return value; }
  static auto conjugate(Scaled<std::complex<double>> value) {
    return Scaled(std::conj(value.mantissa()), value.exponent());
  }

  // Returns the same moments, rescaled to the given shifts.
  template <class T>
  static Moments<T> in_units(const Moments<T>& m, double weight_shift, double value_shift) {
    if (m.weight_shift == weight_shift && m.value_shift == value_shift) return m;
    const double factor = rescale(m.value_shift, value_shift);
    return {weight_shift,
            value_shift,
            m.weight * Real(rescale(m.weight_shift, weight_shift)),
            m.mean_x * factor,
            m.mean_y * factor,
            m.covariance * Real(factor) * Real(factor)};
  }

  template <class T>
  static bool is_finite(T value) {
    return std::isfinite(std::real(value)) && std::isfinite(std::imag(value));
  }

  template <class T>
  static Moments<T> apply(Moments<T> a, Moments<T> b) {
    if (a.weight.mantissa() == 0) std::swap(a, b);
    if (b.weight.mantissa() == 0) {
      // Propagate NaN even from a record of zero weight, as the local computation on a rank does.
      a.mean_x += 0.0 * b.mean_x;
      a.mean_y += 0.0 * b.mean_y;
      a.covariance = a.covariance + b.covariance * Real(0);
      return a;
    }
    const double weight_shift = std::max(a.weight_shift, b.weight_shift);
    const double value_shift = std::max(a.value_shift, b.value_shift);
    a = in_units(a, weight_shift, value_shift);
    b = in_units(b, weight_shift, value_shift);
    // Update the record with the larger weight, so that the corrections are small.
    if ((b.weight - a.weight).mantissa() > 0) std::swap(a, b);
    const Real weight = a.weight + b.weight, share = b.weight / weight;
    const Scaled<T> dx = Scaled(b.mean_x) - Scaled(a.mean_x);
    const Scaled<T> dy = Scaled(b.mean_y) - Scaled(a.mean_y);
    // An infinite value is added to instead, because a step away from it would give NaN.
    const Scaled<T> within = is_finite(a.covariance.mantissa())
                                 ? a.covariance + (b.covariance - a.covariance) * share
                                 : a.covariance + b.covariance;
    return {a.weight_shift,
            a.value_shift,
            weight,
            a.mean_x + (is_finite(a.mean_x) ? (dx * share).value() : b.mean_x),
            a.mean_y + (is_finite(a.mean_y) ? (dy * share).value() : b.mean_y),
            within + dx * (share * (Real(1) - share)) * conjugate(dy)};
  }
};

}  // namespace mpijax
