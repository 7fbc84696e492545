// Calls BLAS and LAPACK through the addresses that SciPy exports for Cython.
#include "blas/routines.h"

#include <atomic>
#include <climits>
#include <cmath>

#include "base/settings.h"

namespace mpijax::blas {
namespace {

// A Fortran routine, which takes all its arguments by address.
struct Routine {
  void* address = nullptr;

  template <class Result = void, class... Arguments>
  Result call(Arguments&&... arguments) const {
    const auto pointer = [](auto& argument) {
      if constexpr (std::is_pointer_v<std::remove_reference_t<decltype(argument)>>)
        return argument;
      else
        return &argument;
    };
    return reinterpret_cast<Result (*)(decltype(pointer(arguments))...)>(address)(
        pointer(arguments)...);
  }
};

// The routines for one element type. For a real type, herk and heevd are syrk and syevd.
struct Library {
  Routine gemv, gemm, herk, trsm, potrf, heevd, iamax;
};

template <class T>
Library library;

std::atomic<bool> is_bound = false;
std::atomic<std::uint64_t> operation_count = 0;

template <class T>
void bind_type(const std::string& letter, const std::function<void*(const std::string&)>& find) {
  const std::string hermitian = letter + (kIsComplex<T> ? "he" : "sy");
  library<T> = {{find(letter + "gemv")},      {find(letter + "gemm")},  {find(hermitian + "rk")},
                {find(letter + "trsm")},      {find(letter + "potrf")}, {find(hermitian + "evd")},
                {find("i" + letter + "amax")}};
}

template <class T>
void count_operations(std::uint64_t if_real) {
  operation_count.fetch_add(kIsComplex<T> ? 4 * if_real : if_real, std::memory_order_relaxed);
}

int narrow(std::size_t size) {
  if (size > INT_MAX) throw Error("BLAS cannot take a matrix with a side of ", size, " entries");
  return static_cast<int>(size);
}

template <class T>
int stride_of(const View<T>& a) {
  return narrow(std::max<std::size_t>(a.stride, 1));
}

template <class T>
char operation_of(const View<T>& a) {
  return a.is_adjoint ? 'C' : 'N';
}

// Calls `function(first, count)` for consecutive parts of `length` that 32 bits can count. It makes
// one call even if the length is zero.
template <class Function>
void in_parts(std::size_t length, Function function) {
  std::size_t first = 0;
  do {
    const std::size_t count = std::min(length - first, settings.count_limit);
    function(first, count);
    first += count;
  } while (first < length);
}

template <class T>
void solve_triangular(char side, const View<T>& l, const View<T>& b) {
  count_operations<T>(l.rows * b.size());
  library<T>.trsm.call(side, 'L', operation_of(l), 'N', narrow(b.rows), narrow(b.columns), T(1),
                       l.data, stride_of(l), b.data, stride_of(b));
}

}  // namespace

void bind(const std::function<void*(const std::string&)>& find) {
  if (is_bound) return;
  bind_type<float>("s", find);
  bind_type<double>("d", find);
  bind_type<std::complex<float>>("c", find);
  bind_type<std::complex<double>>("z", find);
  is_bound = true;
}

void require_bound() {
  if (is_bound) return;
  throw Error(
      "BLAS is loaded when a call of mpijax.linalg is traced, but this program was traced in "
      "another process; trace the function once in this process, for example by jax.eval_shape");
}

std::uint64_t operations() { return operation_count; }

template <class T>
void Routines<T>::multiply(Real<T> alpha, M a, M b, Real<T> beta, M c) {
  count_operations<T>(2 * c.size() * a.columns);
  in_parts(a.columns, [&](std::size_t first, std::size_t count) {
    const View<T> left = a.column_range(first, count), right = b.row_range(first, count);
    const T kept = first == 0 ? beta : 1;
    // gemv is faster for a vector, but does not scale `c` if the matrix is empty.
    if (c.columns == 1 && !b.is_adjoint && count > 0) {
      const View<T> stored = left.is_adjoint ? left.adjoint() : left;
      library<T>.gemv.call(operation_of(left), narrow(stored.rows), narrow(stored.columns),
                           T(alpha), left.data, stride_of(left), right.data, 1, kept, c.data, 1);
      return;
    }
    library<T>.gemm.call(operation_of(left), operation_of(right), narrow(c.rows), narrow(c.columns),
                         narrow(count), T(alpha), left.data, stride_of(left), right.data,
                         stride_of(right), kept, c.data, stride_of(c));
  });
}

template <class T>
void Routines<T>::rank_update(Real<T> alpha, M a, Real<T> beta, M c) {
  count_operations<T>(c.rows * (c.rows + 1) * a.columns);
  in_parts(a.columns, [&](std::size_t first, std::size_t count) {
    library<T>.herk.call('L', operation_of(a), narrow(c.rows), narrow(count), alpha,
                         a.column_range(first, count).data, stride_of(a),
                         first == 0 ? beta : Real<T>(1), c.data, stride_of(c));
  });
}

template <class T>
bool Routines<T>::cholesky(M a) {
  count_operations<T>(a.size() * a.rows / 3);
  int info = 0;
  library<T>.potrf.call('L', narrow(a.rows), a.data, stride_of(a), info);
  return info == 0;
}

template <class T>
void Routines<T>::solve_left(M l, M b) {
  solve_triangular('L', l, b);
}

template <class T>
void Routines<T>::solve_right(M l, M b) {
  solve_triangular('R', l, b);
}

template <class T>
bool Routines<T>::eigh(M a, Real<T>* values) {
  // These are the sizes that LAPACK documents, with room for the blocked reduction.
  const std::size_t n = a.rows, real_size = 1 + 70 * n + 2 * n * n;
  const Matrix<T> work(kIsComplex<T> ? 1 + 70 * n + n * n : real_size, 1);
  const Matrix<int> integers(3 + 5 * n, 1);
  int info = 0;
  if constexpr (kIsComplex<T>) {
    const Matrix<Real<T>> reals(real_size, 1);
    library<T>.heevd.call('V', 'L', narrow(n), a.data, stride_of(a), values, work.data,
                          narrow(work.rows), reals.data, narrow(reals.rows), integers.data,
                          narrow(integers.rows), info);
  } else {
    library<T>.heevd.call('V', 'L', narrow(n), a.data, stride_of(a), values, work.data,
                          narrow(work.rows), integers.data, narrow(integers.rows), info);
  }
  return info == 0;
}

template <class T>
Real<T> Routines<T>::largest(M a) {
  auto* const parts = reinterpret_cast<Real<T>*>(a.data);
  Real<T> result = 0;
  in_parts(a.size() * (kIsComplex<T> ? 2 : 1), [&](std::size_t first, std::size_t count) {
    const int place = library<Real<T>>.iamax.template call<int>(narrow(count), parts + first, 1);
    if (place > 0) result = std::max(result, std::abs(parts[first + place - 1]));
  });
  return result;
}

template struct Routines<float>;
template struct Routines<double>;
template struct Routines<std::complex<float>>;
template struct Routines<std::complex<double>>;

}  // namespace mpijax::blas
