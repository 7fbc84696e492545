// Column-major matrices with 64-bit sizes: a view, and a matrix that owns its memory.
#pragma once

#include <algorithm>
#include <complex>
#include <cstddef>
#include <type_traits>

#include "base/buffer.h"

namespace mpijax::blas {

// The real type that corresponds to T, which is float, double or a complex number of either.
template <class T>
using Real = decltype(std::real(T{}));

template <class T>
constexpr bool kIsComplex = !std::is_same_v<T, Real<T>>;

// The type like T in single precision.
template <class T>
using Single = std::conditional_t<kIsComplex<T>, std::complex<float>, float>;

// Unlike std::conj, this function keeps a real number real.
template <class T>
T conjugate(T x) {
  if constexpr (kIsComplex<T>) return std::conj(x);
  return x;
}

// A view of a matrix, or of that matrix's adjoint (its conjugate transpose). `rows` and `columns`
// describe the view. `stride` is the distance between the columns that are stored.
template <class T>
struct View {
  T* data = nullptr;
  std::size_t rows = 0, columns = 0, stride = 0;
  bool is_adjoint = false;

  View adjoint() const { return {data, columns, rows, stride, !is_adjoint}; }

  View block(std::size_t row, std::size_t column, std::size_t height, std::size_t width) const {
    const std::size_t offset = is_adjoint ? column + row * stride : row + column * stride;
    return {data + offset, height, width, stride, is_adjoint};
  }
  View row_range(std::size_t first, std::size_t count) const {
    return block(first, 0, count, columns);
  }
  View rows_from(std::size_t first) const { return row_range(first, rows - first); }
  View column_range(std::size_t first, std::size_t count) const {
    return block(0, first, rows, count);
  }

  // Returns an element of a view that is not an adjoint.
  T& operator()(std::size_t row, std::size_t column) const { return data[row + column * stride]; }
  std::size_t size() const { return rows * columns; }
};

// Views consecutive elements as a matrix.
template <class T>
View<T> view_of(T* data, std::size_t rows, std::size_t columns) {
  return {data, rows, columns, rows};
}

// Calls `function(row, column)` for each element, in the order of memory.
template <class T, class Function>
void for_each(const View<T>& matrix, Function function) {
  for (std::size_t column = 0; column < matrix.columns; ++column)
    for (std::size_t row = 0; row < matrix.rows; ++row) function(row, column);
}

template <class To, class From>
void copy(const View<To>& to, const View<From>& from) {
  for_each(to, [&](auto i, auto j) { to(i, j) = static_cast<To>(from(i, j)); });
}

// A contiguous matrix that owns its elements. The elements of a new matrix are uninitialised.
template <class T>
class Matrix : public View<T> {
 public:
  Matrix(std::size_t rows, std::size_t columns) : memory_(allocate(rows * columns * sizeof(T))) {
    View<T>::operator=(view_of(reinterpret_cast<T*>(memory_.get()), rows, columns));
  }

  static Matrix zeros(std::size_t rows, std::size_t columns) {
    Matrix result(rows, columns);
    std::fill_n(result.data, result.size(), T{});
    return result;
  }

  template <class From>
  static Matrix copy_of(const View<From>& other) {
    Matrix result(other.rows, other.columns);
    copy(result, other);
    return result;
  }

 private:
  Buffer memory_;
};

}  // namespace mpijax::blas
