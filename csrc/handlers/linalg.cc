// The handlers that use BLAS: the least-squares solve, and the local Gram matrix.
#include "blas/routines.h"
#include "handlers/operations.h"
#include "handlers/targets.h"
#include "linalg/least_squares.h"

namespace mpijax {
namespace {

// Calls `function` with a value of the C++ type of the array's elements.
template <class Function>
void with_blas_type(const Array& array, Function function) {
  // clang-format off
  switch (array.element()) {
    case Element::kFloat32: return function(float{});
    case Element::kFloat64: return function(double{});
    case Element::kComplex64: return function(std::complex<float>{});
    case Element::kComplex128: return function(std::complex<double>{});
    default: require(false, "a dtype that BLAS has");
  }
  // clang-format on
}

// Views the array as a column-major matrix of this shape, after checking its size.
template <class T>
blas::View<T> as_matrix(const Array& array, std::size_t rows, std::size_t columns) {
  require(array.bytes == rows * columns * sizeof(T), "arrays whose shapes fit together");
  return blas::view_of(reinterpret_cast<T*>(array.data), rows, columns);
}

// The operands are the fields of `Problem` in mpijax/linalg/problems.py, without those that are
// None. The results are x, the force and the residual.
template <class T>
void solve_least_squares(const Frame& frame) {
  using R = blas::Real<T>;
  const bool has_weights = frame.option("has_weights"), has_prior = frame.option("has_prior");
  const std::size_t others = 2 + has_weights + has_prior, vectors = frame.result(0).rows();
  require(frame.num_args() > others, "at least one leaf");
  const std::size_t count = frame.arg(0).rows(), parts = frame.option("splits_complex") ? 2 : 1;

  linalg::Problem<T> problem{};
  problem.form = static_cast<linalg::Form>(frame.option("form"));
  problem.samples.count = count;
  problem.samples.parts = parts;
  std::size_t next = 0, columns = 0;
  while (next < frame.num_args() - others) {
    const Array leaf = frame.arg(next++);
    const std::size_t width = leaf.row_bytes() / (parts * sizeof(T));
    problem.samples.leaves.push_back({as_matrix<T>(leaf, parts * width, count).data, width});
    columns += width;
  }
  problem.b = as_matrix<T>(frame.arg(next++), parts * count, vectors);
  if (has_weights) problem.samples.weights = as_matrix<R>(frame.arg(next++), count, 1);
  const Array damping = frame.arg(next++);
  problem.damping = as_matrix<R>(damping, damping.bytes == sizeof(R) ? 1 : columns, 1);
  if (has_prior) problem.prior = as_matrix<T>(frame.arg(next), columns, vectors);

  const auto whole_or_empty = [&](const Array& array) {
    return as_matrix<T>(array, columns, array.bytes ? vectors : 0);
  };
  require(frame.result(1).bytes == frame.result(2).bytes, "a force and a residual of one size");
  const linalg::Solution<T> solution{as_matrix<T>(frame.result(0), columns, vectors),
                                     whole_or_empty(frame.result(1)),
                                     whole_or_empty(frame.result(2))};

  std::size_t bytes = 0;
  const auto run = [&](const Collective& collective) {
    frame.run(collective);
    bytes += frame.usage.bytes;
  };
  linalg::solve(problem, solution,
                {frame.comm.group.rank, frame.comm.group.size, &frame.call, run});
  frame.usage.bytes = bytes;
}

// Computes AᴴA, or with `of_rows` AAᴴ, for each matrix A of a batch. BLAS sees the transpose of a
// row-major array, so the product Aᵀ conj(A) that BLAS computes is AᴴA to XLA.
template <class T>
void store_gram(const Array& in, const Array& out, bool of_rows) {
  const auto shape = in.buffer.dimensions();
  require(shape.size() >= 2, "matrices");
  const std::size_t rows = shape[shape.size() - 2], columns = shape.back();
  const std::size_t order = of_rows ? rows : columns;
  if (order == 0) return;
  const std::size_t batch = out.buffer.element_count() / (order * order);
  const auto all_in = as_matrix<T>(in, columns, batch * rows);
  const auto all_out = as_matrix<T>(out, order, batch * order);
  for (std::size_t i = 0; i < batch; ++i) {
    const blas::View<T> gram = all_out.column_range(i * order, order);
    const blas::View<T> transposed = all_in.column_range(i * rows, rows);
    blas::Routines<T>::rank_update(1, of_rows ? transposed.adjoint() : transposed, 0, gram);
    // Mirror the triangle in bands of rows, so that the strided reads stay in the cache.
    constexpr std::size_t kBand = 16;
    for (std::size_t first = 0; first < order; first += kBand) {
      for (std::size_t column = first; column < order; ++column) {
        for (std::size_t row = first; row < std::min(first + kBand, column); ++row)
          gram(row, column) = blas::conjugate(gram(column, row));
      }
    }
  }
}

ffi::Error local_gram(ffi::AnyBuffer operand, ffi::Result<ffi::AnyBuffer> result, bool of_rows) {
  try {
    blas::require_bound();
    const Array in(operand), out(*result);
    with_blas_type(in, [&]<class T>(T) { store_gram<T>(in, out, of_rows); });
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(text("mpijax gram: ", error.what()));
  }
}

XLA_FFI_DEFINE_HANDLER(
    local_gram_handler, local_gram,
    ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>().Attr<bool>("of_rows"));

}  // namespace

void operations::lstsq(const Frame& frame) {
  require(!frame.device.is_gpu(), "arrays in host memory");
  with_blas_type(frame.result(0), [&]<class T>(T) { solve_least_squares<T>(frame); });
}

void* local_gram_target() { return reinterpret_cast<void*>(local_gram_handler); }

}  // namespace mpijax
