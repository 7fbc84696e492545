// This rank's rows of the matrix A of a least-squares problem, which is never stored whole.
#pragma once

#include <optional>
#include <vector>

#include "blas/routines.h"
#include "linalg/ranks.h"

namespace mpijax::linalg {

// The caller's samples, from which A is made. All arrays are row-major, and belong to XLA.
template <class T>
struct Samples {
  struct Leaf {
    const T* data;
    std::size_t columns;
  };
  // The leaves lie side by side in A. Each has a row for each sample.
  std::vector<Leaf> leaves;
  std::size_t count;
  // The number of rows of A for each sample. If it is 2, then T is real but the leaves are complex,
  // and the real and the imaginary parts of a sample are consecutive rows of A.
  std::size_t parts;
  // The square roots of the samples' normalised weights, or none for plain least squares. With
  // weights, A is weighted and centred. A sample of weight zero is not read, so it may hold NaN.
  std::optional<View<Real<T>>> weights;
};

// A DesignMatrix computes blocks of A = diag(weights) (samples - mean) diag(scales) on demand. Its
// products go through blocks that fit in the cache, so they take one pass and no copy of A.
template <class T>
class DesignMatrix {
 public:
  explicit DesignMatrix(Samples<T> samples)
      : rows(samples.count * samples.parts),
        columns(total_columns(samples)),
        scales(columns, 1),
        samples_(std::move(samples)),
        mean_(Matrix<T>::zeros(columns, samples_.parts)) {}

  // Subtracts the remaining weighted mean, collectively, if the samples have weights. The scales
  // must still be 1.
  void centre(const Ranks& ranks) {
    if (!samples_.weights) return;
    // The rows have one factor of the weights' roots. Add the other factor.
    const auto weights = Matrix<T>::zeros(rows, samples_.parts);
    for (std::size_t row = 0; row < rows; ++row)
      weights(row, row % samples_.parts) = samples_.weights->data[row / samples_.parts];
    Matrix<T> mean = adjoint_times(weights);
    ranks.sum(mean);
    blas::for_each(mean, [&](auto i, auto j) { mean_(i, j) += blas::conjugate(mean(i, j)); });
  }

  const std::size_t rows, columns;
  std::vector<Real<T>> scales;

  // Stores the adjoint of the block of A that begins at this row and column, in the precision of U.
  // Columns beyond the end of A are zero. The adjoint is what BLAS sees of a row-major block.
  template <class U>
  void store_adjoint(std::size_t row, std::size_t column, const View<U>& out) const {
    for (std::size_t i = 0; i < out.columns; ++i) store_row(row + i, column, out.rows, &out(0, i));
  }

  // Calls `function(first_row, block)` for consecutive blocks of whole rows. `vectors` is the
  // number of vectors that the function multiplies by. More vectors are worth larger blocks.
  template <class Function>
  void for_each_block(std::size_t vectors, Function function) const {
    constexpr std::size_t kBlockBytes = 256 << 10, kEnoughRows = 64;
    const std::size_t height = std::max(
        {kBlockBytes / (sizeof(T) * columns + 1), std::min(vectors, kEnoughRows), std::size_t{1}});
    const Matrix<T> buffer(columns, std::min(height, rows));
    for (std::size_t first = 0; first < rows; first += height) {
      const View<T> block = buffer.column_range(0, std::min(height, rows - first));
      store_adjoint(first, 0, block);
      function(first, block.adjoint());
    }
  }

  // Returns A x for this rank's rows.
  Matrix<T> times(const View<T>& x) const {
    Matrix<T> result(rows, x.columns);
    for_each_block(x.columns, [&](std::size_t first, const View<T>& block) {
      Blas::multiply(1, block, x, 0, result.row_range(first, block.rows));
    });
    return result;
  }

  // Returns this rank's term of Aᴴ y.
  Matrix<T> adjoint_times(const View<T>& y) const {
    auto result = Matrix<T>::zeros(columns, y.columns);
    for_each_block(y.columns, [&](std::size_t first, const View<T>& block) {
      Blas::multiply(1, block.adjoint(), y.row_range(first, block.rows), 1, result);
    });
    return result;
  }

  // Returns this rank's term of Aᴴ (b - A x), from one pass over the samples.
  Matrix<T> adjoint_times_residual(const View<T>& b, const View<T>& x) const {
    auto result = Matrix<T>::zeros(columns, b.columns);
    const auto residual = Matrix<T>::copy_of(b);
    for_each_block(b.columns, [&](std::size_t first, const View<T>& block) {
      const View<T> part = residual.row_range(first, block.rows);
      Blas::multiply(-1, block, x, 1, part);
      Blas::multiply(1, block.adjoint(), part, 1, result);
    });
    return result;
  }

  // Returns the largest real or imaginary part of an entry in this rank's rows.
  Real<T> largest() const {
    Real<T> result = 0;
    for_each_block(1, [&](std::size_t, const View<T>& block) {
      result = std::max(result, Blas::largest(block));
    });
    return result;
  }

 private:
  using Blas = blas::Routines<T>;

  static std::size_t total_columns(const Samples<T>& samples) {
    std::size_t total = 0;
    for (const auto& leaf : samples.leaves) total += leaf.columns;
    return total;
  }

  // Stores the conjugates of `count` entries of a row of A, from column `first` on.
  template <class U>
  void store_row(std::size_t row, std::size_t first, std::size_t count, U* out) const {
    const std::size_t parts = samples_.parts, sample = row / parts, part = row % parts;
    const Real<T> weight = samples_.weights ? samples_.weights->data[sample] : 1;
    std::size_t done = 0, leaf_begin = 0;
    for (const auto& leaf : samples_.leaves) {
      const std::size_t column = first + done, leaf_end = leaf_begin + leaf.columns;
      if (weight != 0 && done < count && column < leaf_end) {
        const std::size_t length = std::min(count - done, leaf_end - column);
        const T* const in =
            leaf.data + (sample * leaf.columns + column - leaf_begin) * parts + part;
        const auto convert = parts == 1 ? &convert_entries<1, U> : &convert_entries<2, U>;
        convert(length, in, &mean_(column, part), &scales[column], weight, out + done);
        done += length;
      }
      leaf_begin = leaf_end;
    }
    std::fill(out + done, out + count, U{});
  }

  // The step between the inputs is a template parameter, so that the compiler vectorises the loop.
  template <std::size_t kStep, class U>
  static void convert_entries(std::size_t count, const T* in, const T* mean, const Real<T>* scales,
                              Real<T> weight, U* __restrict out) {
    for (std::size_t i = 0; i < count; ++i)
      out[i] = static_cast<U>(blas::conjugate(in[i * kStep] - mean[i]) * weight * scales[i]);
  }

  Samples<T> samples_;
  Matrix<T> mean_;  // This matrix has a column for each part.
};

}  // namespace mpijax::linalg
