// Scales a least-squares problem, chooses its form and its precision, and solves it.
#include "linalg/least_squares.h"

#include "linalg/factorisations.h"

namespace mpijax::linalg {
namespace {

// Above this order, the fallback would take too much memory and time on one rank.
constexpr std::size_t kMaxOrderForEigenvectors = 8192;

// A factorisation in single precision saves half of the arithmetic, but its refinement takes about
// ten passes over the samples. That pays off for a large matrix with few right-hand sides.
constexpr std::size_t kMinOrderForRefinement = 1024, kMaxVectorsForRefinement = 8;

// Returns the e for which x / 2^e is near 1, clipped so that 2^e and 2^-e are normal numbers.
template <class R>
int exponent_of(R x) {
  constexpr int kLimit = -std::numeric_limits<R>::min_exponent;
  return std::clamp(std::ilogb(x), -kLimit, kLimit);
}

// Multiplies each entry by 2^exponent, which need not be a representable number itself.
template <class T>
void scale(const View<T>& x, int exponent) {
  auto* const parts = reinterpret_cast<Real<T>*>(x.data);
  const Real<T> first = std::ldexp(Real<T>(1), exponent / 2);
  const Real<T> second = std::ldexp(Real<T>(1), exponent - exponent / 2);
  for (std::size_t i = 0; i < x.size() * sizeof(T) / sizeof(Real<T>); ++i)
    parts[i] = parts[i] * first * second;
}

// A Solver works on a scaled problem without a prior, whose unknown z is x - prior in new units.
template <class T>
class Solver {
 public:
  Solver(const Problem<T>& problem, const Ranks& ranks)
      : ranks_(ranks),
        a_(problem.samples),
        b_(Matrix<T>::copy_of(problem.b)),
        damping_(a_.columns, problem.damping(0, 0)),
        offsets_(ranks.offsets(a_.rows)) {
    std::copy_n(problem.damping.data, problem.damping.rows, damping_.begin());
    a_.centre(ranks);
    // Without damping, the rounding errors in a constant column would pass for a direction to solve
    // for. A second pass makes such a column exactly zero.
    if (std::ranges::min(damping_) == 0) a_.centre(ranks);
    if (problem.prior.size() != 0) {
      const Matrix<T> explained = a_.times(problem.prior);
      blas::for_each(b_, [&](auto i, auto j) { b_(i, j) -= explained(i, j); });
    }
    choose_form(problem.form);
    bring_into_range();
  }

  void solve(const Problem<T>& problem, const Solution<T>& solution) {
    const Matrix<T> rhs = is_dual_ ? from_all_ranks(b_) : adjoint_times(b_);
    const Matrix<T> unknown = solve_system(Matrix<T>::copy_of(rhs));
    const Matrix<T> z = is_dual_ ? adjoint_times(own_rows(unknown)) : Matrix<T>::copy_of(unknown);
    unscale(z, solution.x, /*is_gradient=*/false);
    blas::for_each(problem.prior, [&](auto i, auto j) { solution.x(i, j) += problem.prior(i, j); });
    if (solution.force.size() == 0) return;
    unscale(normal_residual(z), solution.residual, /*is_gradient=*/true);
    if (!is_dual_ && problem.prior.size() == 0)
      return unscale(rhs, solution.force, /*is_gradient=*/true);
    blas::copy(b_, problem.b);
    scale_columns_of_b();
    unscale(adjoint_times(b_), solution.force, /*is_gradient=*/true);
  }

 private:
  using R = Real<T>;
  using Blas = blas::Routines<T>;

  // The dual form needs the same damping for all columns. Scaling each column of A achieves that,
  // unless only some columns are undamped. Very unequal scales make the matrix ill-conditioned, so
  // the automatic choice avoids them, as `Problem.prefers_dual` does in Python.
  void choose_form(Form form) {
    const auto [least, most] = std::ranges::minmax(damping_);
    const bool is_uniform = !(least < most), allows_dual = is_uniform || least > 0;
    const bool is_similar = least >= std::sqrt(std::numeric_limits<R>::epsilon()) * most;
    const bool prefers_dual = (is_uniform || is_similar) && offsets_.back() < a_.columns;
    is_dual_ = form == Form::kAuto ? prefers_dual : form == Form::kDual;
    if (!is_dual_ || is_uniform) return;
    for (std::size_t i = 0; i < a_.columns; ++i) {
      a_.scales[i] = allows_dual ? std::sqrt(least / damping_[i]) : kNan;
      damping_[i] = least;
    }
  }

  // Scales the largest entries of A and of each column of b to about 1. Products then stay in
  // range, also in single precision.
  void bring_into_range() {
    const R root = std::sqrt(std::abs(std::ranges::min(damping_)));
    std::vector<std::int64_t> exponents{exponent_of(std::max(a_.largest(), root))};
    for (std::size_t j = 0; j < b_.columns; ++j)
      exponents.push_back(exponent_of(Blas::largest(b_.column_range(j, 1))));
    ranks_.maximise(exponents);
    a_exponent_ = exponents[0];
    b_exponents_.assign(exponents.begin() + 1, exponents.end());
    // Where b is all zero, keep its unit. The prior may have cancelled b, and Aᴴb must stay finite.
    std::ranges::replace(b_exponents_, exponent_of(R(0)), 0);
    for (R& each : a_.scales) each = std::ldexp(each, -a_exponent_);
    for (R& each : damping_) each = std::ldexp(each, -2 * a_exponent_);
    scale_columns_of_b();
  }

  void scale_columns_of_b() {
    for (std::size_t j = 0; j < b_.columns; ++j) scale(b_.column_range(j, 1), -b_exponents_[j]);
  }

  // Converts to the caller's units. A gradient such as Aᴴb scales inversely to the unknown.
  void unscale(const View<T>& scaled, const View<T>& out, bool is_gradient) const {
    blas::for_each(out, [&](auto i, auto j) {
      const R factor = std::ldexp(a_.scales[i], a_exponent_);
      out(i, j) = is_gradient ? scaled(i, j) / factor : scaled(i, j) * factor;
    });
    for (std::size_t j = 0; j < out.columns; ++j)
      scale(out.column_range(j, 1), b_exponents_[j] + (is_gradient ? a_exponent_ : -a_exponent_));
  }

  View<T> own_rows(const View<T>& all) const {
    return all.row_range(offsets_[ranks_.rank], a_.rows);
  }

  Matrix<T> from_all_ranks(const View<T>& own) const {
    auto all = Matrix<T>::zeros(offsets_.back(), own.columns);
    blas::copy(own_rows(all), own);
    ranks_.sum(all);
    return all;
  }

  Matrix<T> adjoint_times(const View<T>& y) const {
    Matrix<T> result = a_.adjoint_times(y);
    ranks_.sum(result);
    return result;
  }

  // Returns Aᴴb - (AᴴA + damping) z.
  Matrix<T> normal_residual(const View<T>& z) const {
    Matrix<T> result = a_.adjoint_times_residual(b_, z);
    ranks_.sum(result);
    blas::for_each(result, [&](auto i, auto j) { result(i, j) -= damping_[i] * z(i, j); });
    return result;
  }

  // Returns b - (AAᴴ + damping) y, for the rows of all ranks.
  Matrix<T> dual_residual(const View<T>& y) const {
    const View<T> own = own_rows(y);
    const Matrix<T> result = a_.times(adjoint_times(own));
    blas::for_each(result, [&](auto i, auto j) {
      result(i, j) = b_(i, j) - result(i, j) - damping_[0] * own(i, j);
    });
    return from_all_ranks(result);
  }

  template <class U>
  Gram<U> gram() const {
    if (!is_dual_) return Gram<U>::normal(a_, damping_);
    return Gram<U>::dual(a_, std::vector<R>(offsets_.back(), damping_[0]), offsets_, ranks_);
  }

  // Returns the solution of the chosen form's system, by the first method that succeeds.
  Matrix<T> solve_system(Matrix<T> x) const {
    if constexpr (std::is_same_v<R, double>) {
      if (x.rows >= kMinOrderForRefinement && x.columns <= kMaxVectorsForRefinement) {
        if (auto refined = solve_by_refinement(x)) return std::move(*refined);
      }
    }
    const Gram<T> matrix = gram<T>();
    if (const auto factor = Cholesky<T>::of(matrix, ranks_))
      factor->solve(x);
    else if (x.rows <= kMaxOrderForEigenvectors)
      solve_by_eigenvectors(matrix, x, ranks_);
    else
      std::fill_n(x.data, x.size(), T(kNan));
    return x;
  }

  // Factorises in single precision, and refines the solution with residuals in double precision, as
  // LAPACK's dsposv does. Returns nothing if the matrix is too ill-conditioned for that.
  std::optional<Matrix<T>> solve_by_refinement(const View<T>& rhs) const {
    using U = blas::Single<T>;
    // Each step multiplies the error by about the relative error of a solve in single precision.
    // Once a correction is below the ratio of the two precisions, the next error is therefore that
    // of a solve in double precision.
    constexpr R kTolerance = 0x1p-29, kSlowestRate = 0.125;
    const auto factor = Cholesky<U>::of(gram<U>(), ranks_);
    if (!factor) return std::nullopt;

    auto x = Matrix<T>::zeros(rhs.rows, rhs.columns), residual = Matrix<T>::copy_of(rhs);
    for (R limit = 1;; limit *= kSlowestRate) {
      // The residual shrinks towards the bottom of the single range, so it is rescaled.
      const int exponent = exponent_of(Blas::largest(residual));
      scale(residual, -exponent);
      const auto single = Matrix<U>::copy_of(residual);
      factor->solve(single);
      const auto correction = Matrix<T>::copy_of(single);
      scale(correction, exponent);
      blas::for_each(x, [&](auto i, auto j) { x(i, j) += correction(i, j); });
      // All ranks have the same x and correction, so they all decide alike.
      const auto is_within = [&](R bound) {
        for (std::size_t j = 0; j < x.columns; ++j) {
          const R size = Blas::largest(x.column_range(j, 1));
          for (std::size_t i = 0; i < x.rows; ++i)
            if (!(std::abs(correction(i, j)) <= 2 * bound * size)) return false;
        }
        return true;
      };
      if (is_within(kTolerance)) return x;
      if (!is_within(limit)) return std::nullopt;
      residual = is_dual_ ? dual_residual(x) : normal_residual(x);
    }
  }

  static constexpr R kNan = std::numeric_limits<R>::quiet_NaN();

  const Ranks& ranks_;
  DesignMatrix<T> a_;
  Matrix<T> b_;
  std::vector<R> damping_;
  std::vector<std::size_t> offsets_;  // These are the first row of each rank, and then the total.
  bool is_dual_;
  int a_exponent_;
  std::vector<int> b_exponents_;
};

}  // namespace

template <class T>
void solve(const Problem<T>& problem, const Solution<T>& solution, const Ranks& ranks) {
  blas::require_bound();
  if (solution.x.size() != 0) Solver<T>(problem, ranks).solve(problem, solution);
}

#define MPIJAX_INSTANTIATE(T) \
  template void solve(const Problem<T>&, const Solution<T>&, const Ranks&);
MPIJAX_INSTANTIATE(float)
MPIJAX_INSTANTIATE(double)
MPIJAX_INSTANTIATE(std::complex<float>)
MPIJAX_INSTANTIATE(std::complex<double>)
#undef MPIJAX_INSTANTIATE

}  // namespace mpijax::linalg
