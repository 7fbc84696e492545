// A damped Gram matrix G = M Mᴴ + diag(damping), for a matrix M whose columns the ranks share out.
#pragma once

#include <span>
#include <vector>

#include "blas/routines.h"
#include "linalg/design_matrix.h"

namespace mpijax::linalg {

// A Gram holds this rank's columns of M, in the precision of U. They are the only copy that a solve
// makes of the samples. G itself is computed on demand, in panels of a few columns.
template <class U>
class Gram {
 public:
  // Returns AᴴA + diag(damping). The columns of M are the rows of A, so nothing is sent.
  template <class T>
  static Gram normal(const DesignMatrix<T>& a, std::span<const Real<T>> damping) {
    Gram gram(damping, Matrix<U>(a.columns, a.rows));
    a.store_adjoint(0, 0, gram.storage_);
    gram.blocks_.push_back(gram.storage_);
    return gram;
  }

  // Returns AAᴴ + diag(damping), where rank r holds the rows of A from `offsets[r]` on. Each rank
  // receives all rows of an equal share of the columns. The columns travel in several rounds, which
  // keeps the send buffer small.
  template <class T>
  static Gram dual(const DesignMatrix<T>& a, std::span<const Real<T>> damping,
                   std::span<const std::size_t> offsets, const Ranks& ranks) {
    constexpr std::size_t kMaxWidth = 512, kSmallBytes = 1 << 20, kMinRoundsIfLarge = 4;
    const auto divide = [](std::size_t x, std::size_t y) { return (x + y - 1) / y; };
    const std::size_t rows = offsets.back(), share = divide(a.columns, ranks.size);
    const bool is_small = rows * share * sizeof(U) <= kSmallBytes;
    const std::size_t rounds = std::max(divide(share, kMaxWidth), is_small ? 1 : kMinRoundsIfLarge);
    const std::size_t width = divide(share, rounds);

    Gram gram(damping, Matrix<U>(width, rounds * rows));
    const Matrix<U> sent(width, ranks.size * a.rows);
    for (std::size_t round = 0; round < rounds; ++round) {
      for (int peer = 0; peer < ranks.size; ++peer) {
        const std::size_t column = (round * ranks.size + peer) * width;
        a.store_adjoint(0, column, sent.column_range(peer * a.rows, a.rows));
      }
      const View<U> received = gram.storage_.column_range(round * rows, rows);
      ranks.alltoall(sent, received, offsets);
      gram.blocks_.push_back(received.adjoint());
    }
    return gram;
  }

  std::size_t order() const { return damping_.size(); }

  // Computes the panel S = G - L Lᴴ on the rank `root`. A panel that starts at column `first` has
  // the rows from `first` to the end, and only its lower trapezoid is defined. `factors` are this
  // rank's columns of L, each with at least those last rows.
  //
  // `buffer` needs room for the panel and one more column. Returns the diagonal of G within the
  // panel, which lies in that column. This function is collective.
  View<U> sum_panel(std::size_t first, std::size_t width, std::span<const Matrix<U>> factors,
                    U* buffer, int root, const Ranks& ranks) const {
    const std::size_t height = order() - first;
    const View<U> panel = blas::view_of(buffer, height, width);
    const View<U> diagonal = blas::view_of(buffer + panel.size(), width, 1);
    for (const View<U>& block : blocks_)
      add_product(1, block.rows_from(first), &block == &blocks_.front() ? 0 : 1, panel);
    for (std::size_t i = 0; i < width; ++i) {
      if (ranks.rank == root) panel(i, i) += damping_[first + i];
      diagonal(i, 0) = panel(i, i);
    }
    for (const View<U>& factor : factors)
      add_product(-1, factor.rows_from(factor.rows - height), 1, panel);
    if (ranks.size > 1) sum_trapezoid(panel, diagonal, root, ranks);
    return diagonal;
  }

 private:
  using Blas = blas::Routines<U>;

  template <class R>
  Gram(std::span<const R> damping, Matrix<U> storage)
      : damping_(damping.begin(), damping.end()), storage_(std::move(storage)) {}

  // Replaces the panel by beta times the panel, plus alpha times the first columns of m mᴴ.
  static void add_product(Real<U> alpha, const View<U>& m, Real<U> beta, const View<U>& panel) {
    const std::size_t width = panel.columns;
    const View<U> top = m.row_range(0, width);
    Blas::rank_update(alpha, top, beta, panel.row_range(0, width));
    Blas::multiply(alpha, m.rows_from(width), top.adjoint(), beta, panel.rows_from(width));
  }

  // Sums the lower trapezoid of a contiguous panel, and the vector behind the panel, on `root`. The
  // columns are first moved together, so that the undefined triangle above them is not sent.
  static void sum_trapezoid(const View<U>& panel, const View<U>& vector, int root,
                            const Ranks& ranks) {
    U* const end = vector.data + vector.rows;
    U* packed = vector.data;
    for (std::size_t j = panel.columns; j-- > 0;) {
      packed -= panel.rows - j;
      std::memmove(packed, &panel(j, j), (panel.rows - j) * sizeof(U));
    }
    ranks.sum_on(root, blas::view_of(packed, end - packed, 1));
    for (std::size_t j = 0; j < panel.columns && ranks.rank == root; ++j) {
      std::memmove(&panel(j, j), packed, (panel.rows - j) * sizeof(U));
      packed += panel.rows - j;
    }
  }

  std::vector<Real<U>> damping_;
  Matrix<U> storage_;
  std::vector<View<U>> blocks_;  // These views of the storage, side by side, are our columns of M.
};

}  // namespace mpijax::linalg
