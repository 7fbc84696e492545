// Solves systems with a Gram matrix: by a distributed Cholesky factorisation, or by eigenvectors.
//
// Right-hand sides and solutions are replicated. All functions here are collective.
#pragma once

#include <cmath>
#include <limits>
#include <optional>
#include <vector>

#include "linalg/gram.h"

namespace mpijax::linalg {

// Returns the size of the rounding errors in a pivot, relative to the diagonal entry that the pivot
// comes from. It is also the size of the errors in an eigenvalue, relative to the largest
// eigenvalue. mpijax/linalg/factorisations.py has the same formula.
template <class U>
Real<U> rounding_level(std::size_t order) {
  return 4 * std::sqrt(static_cast<Real<U>>(order)) * std::numeric_limits<Real<U>>::epsilon();
}

// The factor L of G = L Lᴴ. Its panels of columns are dealt out to the ranks in turn.
//
// The algorithm is the left-looking "fan-in" Cholesky factorisation. For each panel, every rank
// computes its term of G, and subtracts the updates from its own earlier panels of L. One reduction
// then gives the panel's owner the sum to factorise. G is therefore never stored, L is never sent,
// and one triangle travels in all.
template <class U>
class Cholesky {
 public:
  // Returns the factor, or nothing if a pivot is lost in rounding errors or is not a number.
  static std::optional<Cholesky> of(const Gram<U>& gram, const Ranks& ranks) {
    Cholesky factor(gram.order(), ranks);
    const Matrix<U> buffer(gram.order(), factor.width_ + 1);
    for (std::size_t index = 0; index < factor.num_panels(); ++index) {
      const auto [first, width, owner] = factor.place(index);
      const View<U> diagonal =
          gram.sum_panel(first, width, factor.panels_, buffer.data, owner, ranks);
      const View<U> panel = blas::view_of(buffer.data, gram.order() - first, width);
      if (!ranks.all(owner != ranks.rank || factor.append(panel, diagonal))) return std::nullopt;
    }
    return factor;
  }

  // Replaces x by G⁻¹x.
  void solve(const View<U>& x) const {
    // Going forward, each rank adds up the updates from its own panels. One rank starts from x.
    const auto sums =
        ranks_.rank == 0 ? Matrix<U>::copy_of(x) : Matrix<U>::zeros(x.rows, x.columns);
    std::vector<Matrix<U>> halfway;  // These are the rows of L⁻¹x that belong to our panels.
    for (std::size_t index = 0; index < num_panels(); ++index) {
      const auto [first, width, owner] = place(index);
      auto part = Matrix<U>::copy_of(sums.row_range(first, width));
      ranks_.sum_on(owner, part);
      if (owner != ranks_.rank) continue;
      const View<U>& panel = panels_[index / ranks_.size];
      Blas::solve_left(panel.row_range(0, width), part);
      Blas::multiply(-1, panel.rows_from(width), part, 1, sums.rows_from(first + width));
      halfway.push_back(std::move(part));
    }
    for (std::size_t index = num_panels(); index-- > 0;) {
      const auto [first, width, owner] = place(index);
      const bool is_ours = owner == ranks_.rank;
      const auto part =
          is_ours ? std::move(halfway[index / ranks_.size]) : Matrix<U>::zeros(width, x.columns);
      if (is_ours) {
        const View<U>& panel = panels_[index / ranks_.size];
        Blas::multiply(-1, panel.rows_from(width).adjoint(), x.rows_from(first + width), 1, part);
        Blas::solve_left(panel.row_range(0, width).adjoint(), part);
      }
      ranks_.broadcast(owner, part);
      blas::copy(x.row_range(first, width), part);
    }
  }

 private:
  using Blas = blas::Routines<U>;

  // Wide panels make BLAS efficient. Narrow panels share the work and the memory more evenly. A
  // small matrix is one panel, which rank 0 factorises whole.
  static std::size_t panel_width(std::size_t order, int ranks) {
    constexpr std::size_t kNarrowest = 64, kWidest = 256, kPanelsPerRank = 4;
    if (order <= kWidest) return std::max<std::size_t>(order, 1);
    return std::clamp(round_up(order / (kPanelsPerRank * ranks), 16), kNarrowest, kWidest);
  }

  Cholesky(std::size_t order, const Ranks& ranks)
      : ranks_(ranks), order_(order), width_(panel_width(order, ranks.size)) {}

  struct Place {
    std::size_t first, width;
    int owner;
  };
  std::size_t num_panels() const { return (order_ + width_ - 1) / width_; }
  Place place(std::size_t index) const {
    const std::size_t first = index * width_;
    return {first, std::min(width_, order_ - first), static_cast<int>(index % ranks_.size)};
  }

  // Factorises a summed panel and keeps it. Returns false if a pivot is too small.
  bool append(const View<U>& panel, const View<U>& diagonal) {
    const View<U> top = panel.row_range(0, panel.columns);
    if (!Blas::cholesky(top)) return false;
    for (std::size_t i = 0; i < top.rows; ++i) {
      if (!(std::norm(top(i, i)) > rounding_level<U>(order_) * std::real(diagonal(i, 0))))
        return false;
    }
    Blas::solve_right(top.adjoint(), panel.rows_from(top.rows));
    panels_.push_back(Matrix<U>::copy_of(panel));
    return true;
  }

  const Ranks& ranks_;
  std::size_t order_, width_;
  std::vector<Matrix<U>> panels_;  // These are this rank's panels, without the rows above each.
};

// Replaces x by G⁺x, where the pseudo-inverse drops the eigenvalues that are lost in rounding
// errors. Rank 0 holds the whole matrix for this. If G is not finite, x becomes NaN.
template <class U>
void solve_by_eigenvectors(const Gram<U>& gram, const View<U>& x, const Ranks& ranks) {
  using Blas = blas::Routines<U>;
  constexpr std::size_t kWidth = 256;
  const std::size_t order = gram.order(), kept = ranks.rank == 0 ? order : 0;
  const auto vectors = Matrix<U>::zeros(kept, kept);
  const Matrix<U> buffer(order, kWidth + 1);
  bool is_finite = true;
  for (std::size_t first = 0; first < order; first += kWidth) {
    const View<U> panel =
        blas::view_of(buffer.data, order - first, std::min(kWidth, order - first));
    gram.sum_panel(first, panel.columns, {}, buffer.data, 0, ranks);
    if (ranks.rank != 0) continue;
    blas::for_each(panel, [&](auto i, auto j) {
      if (i < j) return;
      vectors(first + i, first + j) = panel(i, j);
      is_finite &= std::isfinite(std::real(panel(i, j)) + std::imag(panel(i, j)));
    });
  }
  if (ranks.rank == 0) {
    std::vector<Real<U>> values(order);
    if (is_finite && Blas::eigh(vectors, values.data())) {
      const Real<U> floor = rounding_level<U>(order) * std::max(values.back(), -values.front());
      const Matrix<U> coefficients(order, x.columns);
      Blas::multiply(1, vectors.adjoint(), x, 0, coefficients);
      blas::for_each(coefficients, [&](auto i, auto j) {
        coefficients(i, j) *= std::abs(values[i]) > floor ? 1 / values[i] : 0;
      });
      Blas::multiply(1, vectors, coefficients, 0, x);
    } else {
      std::fill_n(x.data, x.size(), U(std::numeric_limits<Real<U>>::quiet_NaN()));
    }
  }
  ranks.broadcast(0, x);
}

}  // namespace mpijax::linalg
