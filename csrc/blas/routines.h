// The routines of BLAS and LAPACK that mpijax uses, from the library that SciPy brings.
//
// That library takes 32-bit sizes. A product is therefore summed in parts if its inner dimension is
// too long, and any other size that does not fit is an error. The templates exist for float, double
// and the complex numbers of both.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "blas/matrix.h"

namespace mpijax::blas {

// Looks up all routines. `find` maps a name such as "dsyrk" to the routine's address.
void bind(const std::function<void*(const std::string&)>& find);

// Throws unless `bind` has been called.
void require_bound();

// Returns the number of real floating-point operations of all products, triangular solves and
// Cholesky factorisations so far. The tests compare this count with the manual's cost model.
std::uint64_t operations();

template <class T>
struct Routines {
  using M = const View<T>&;

  // Computes c = alpha a b + beta c. If beta is zero, `c` may be uninitialised.
  static void multiply(Real<T> alpha, M a, M b, Real<T> beta, M c);

  // Computes the lower triangle of c = alpha a aᴴ + beta c, by syrk or herk.
  static void rank_update(Real<T> alpha, M a, Real<T> beta, M c);

  // Replaces the lower triangle of `a` by its Cholesky factor. Returns whether that succeeded.
  static bool cholesky(M a);

  // Replace b by l⁻¹ b, and by b l⁻¹. `l` is a lower triangle, or the adjoint of a lower triangle.
  static void solve_left(M l, M b);
  static void solve_right(M l, M b);

  // Replaces the Hermitian matrix in the lower triangle of `a` by its eigenvectors, and stores the
  // eigenvalues in ascending order. Returns whether that succeeded.
  static bool eigh(M a, Real<T>* values);

  // Returns the largest absolute value among the real and imaginary parts of a contiguous matrix.
  static Real<T> largest(M a);
};

}  // namespace mpijax::blas
