// Solves a damped least-squares problem whose rows are split over the ranks, in any numbers.
#pragma once

#include "linalg/design_matrix.h"

namespace mpijax::linalg {

// The normal form solves with AᴴA, and the dual form with AAᴴ. kAuto takes the smaller matrix.
// mpijax/linalg/with_blas.py passes these numbers.
enum class Form { kAuto, kNormal, kDual };

// The problem of minimising |A x - b|² + Σ damping |x - prior|², for each column of b.
template <class T>
struct Problem {
  Samples<T> samples;
  View<T> b;
  View<Real<T>> damping;  // There is one entry, or an entry for each column of A.
  View<T> prior;          // This matrix is empty if the prior is zero.
  Form form;
};

// The results, each with a row for each column of A, and with the same bits on all ranks.
template <class T>
struct Solution {
  View<T> x;
  // These are Aᴴb and the residual of the normal equations. They are not computed if empty.
  View<T> force, residual;
};

// Solves the problem collectively. If the solve fails, x is NaN on all ranks.
template <class T>
void solve(const Problem<T>& problem, const Solution<T>& solution, const Ranks& ranks);

}  // namespace mpijax::linalg
