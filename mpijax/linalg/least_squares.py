"""Solves damped least-squares problems whose rows are split over the ranks."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from .._arrays.leaves import PyTree, as_arrays, label, widened
from .._arrays.scale_hints import scale_hint
from .._arrays.scaling import exponent_of, scaled, weight_exponent
from .._primitive.eager import public
from .._spmd.axes import AnyComm, choose
from .._spmd.splits import Rows
from .._summaries.merging import merge
from .._summaries.records import ScaledSum, Total
from .._summaries.samples import as_real
from ..collectives import allgather, allreduce, bcast, reduce_scatter
from ..comm import CommLike
from .dual import solve_dual
from .krylov import cg_cycle
from .solving import Layout, SolveInfo, solve, solve_hermitian
from .vectors import adjoint_times, leaves_of, matmul

_METHODS = ("auto", "normal", "dual", "cg")

# Above this number of columns, "auto" uses "cg" in place of "normal". The Gram matrix would take
# memory even when the dual form is chosen, because XLA allocates for both branches of a `cond`.
_MAX_NORMAL_COLUMNS = 8192


def _as_matrix(a: PyTree, b: Any) -> tuple[Array, Array, Layout]:
    """Joins the leaves of ``a`` into one matrix, with their columns side by side.

    Returns the matrix, ``b`` in the same dtype, and the layout that turns a solution into a pytree.
    """
    leaves, b = leaves_of(a, "a"), as_arrays(b, "b")
    if not isinstance(b, Array) or b.ndim != 1:
        raise ValueError(
            "mpijax: b must be one array with an entry for each of this rank's rows; use "
            "jax.vmap to solve for several right-hand sides"
        )
    for leaf in leaves:
        if leaf.shape[:1] != b.shape:
            raise ValueError(
                f"mpijax: a has an array of shape {leaf.shape}, but needs {len(b)} rows, like b"
            )
    dtype = jnp.result_type(*map(widened, [*leaves, b]))
    sizes = [math.prod(leaf.shape[1:]) for leaf in leaves]
    columns = [x.reshape(len(b), n).astype(dtype) for x, n in zip(leaves, sizes, strict=True)]
    row = [jax.ShapeDtypeStruct(leaf.shape[1:], dtype) for leaf in leaves]
    layout = Layout(jax.tree.unflatten(jax.tree.structure(a), row), dtype)
    return lax.concatenate(columns, 1), b.astype(dtype), layout


def _describe_columns(a: PyTree) -> str:
    """Describes the leaves behind the columns, in text that the ranks compare for a mismatch."""
    leaves = jax.tree.leaves_with_path(a)
    return ", ".join(f"{label(path)}{list(jnp.shape(leaf)[1:])}" for path, leaf in leaves)


def _gram(a: Array) -> Array:
    """Returns AᴴA from real products, which are up to three times as fast on a CPU."""
    if not jnp.iscomplexobj(a):
        return matmul(a.T, a)
    mixed = matmul(a.real.T, a.imag)
    return lax.complex(_gram(a.real) + _gram(a.imag), mixed - mixed.T)


def _solve_normal(a: Array, b: Array, damping: Array, comm: AnyComm) -> Array:
    """Solves the normal equations by a Cholesky factorisation, which every rank computes."""
    # Use two calls, so that JAX sees that the matrix does not depend on `b`, and can transpose.
    gram, rhs = allreduce(_gram(a), comm=comm), allreduce(adjoint_times(a, b), comm=comm)
    gram += damping * jnp.eye(len(gram), dtype=a.dtype)
    factor = jnp.linalg.cholesky(lax.stop_gradient(gram))
    # Define the derivative here, because the backward pass of JAX's own solve treats a Hermitian
    # matrix as symmetric.
    x = solve_hermitian(lambda x: matmul(gram, x), rhs, lambda y: cho_solve((factor, True), y))
    # Broadcast rank 0's solution, because ranks with other processors or numbers of threads may
    # have rounded differently.
    return bcast(x, comm=comm)


def _solve_by_cg(
    a: Array, b: Array, damping: Array, tol: Any, maxiter: Any, must_converge: bool, comm: AnyComm
) -> tuple[Array, SolveInfo]:
    """Solves the normal equations by conjugate gradients, without forming AᴴA.

    Each rank holds one part of the solution, and the parts are gathered at the end. With
    ``must_converge``, an unconverged solution is NaN.
    """
    columns = a.shape[1]

    def whole(part: Array) -> Array:
        return lax.slice_in_dim(allgather(part, tiled=True, comm=comm), 0, columns)

    def back(y: Array) -> Array:
        padded = jnp.pad(adjoint_times(a, y), (0, -columns % comm.size))
        return reduce_scatter(padded, tiled=True, comm=comm)

    def operator(part: Array) -> Array:
        return back(matmul(a, whole(part))) + damping * part

    tol = float(jnp.finfo(a.dtype).eps) ** (2 / 3) if tol is None else tol
    part, info = solve(
        cg_cycle,
        operator,
        back(b),
        tol=tol,
        maxiter=maxiter,
        comm=comm,
        is_hermitian=True,
        must_converge=must_converge,
    )
    return whole(part), info


@public("method", "return_info", sharding=Rows(("a", "b")))
def lstsq(
    a: PyTree,
    b: Array,
    *,
    damping: Any = 0.0,
    method: str = "auto",
    tol: float | None = None,
    maxiter: int | None = None,
    return_info: bool = False,
    comm: CommLike = None,
) -> PyTree:
    """Solves a damped least-squares problem whose rows are split over the ranks.

    The solution is ``x = (AᴴA + damping)⁻¹ Aᴴb``, which minimises ``|Ax - b|² + damping |x|²``.
    With per-sample gradients as the rows, this is the update of stochastic reconfiguration (SR).
    All methods are differentiable with respect to ``a``, ``b`` and ``damping``. Below, A has N rows
    on all ranks together, and P columns.

    Args:
        a: This rank's rows of A, of which there may be any number. It is a matrix, or a pytree of
            arrays of shape (rows, ...), such as per-sample gradients.
        b: This rank's entries of b, of shape (rows,).
        damping: A non-negative number, the same on all ranks. It may be traced. If it is zero, the
            matrix that the method solves with must be invertible.
        method: ``"normal"`` factors the P × P matrix ``AᴴA + damping``. ``"dual"`` (minSR) factors
            the N × N matrix ``AAᴴ + damping``. ``"cg"`` solves the normal equations by conjugate
            gradients. ``"auto"`` chooses when it runs: ``"dual"`` if N < P, otherwise ``"normal"``
            up to P = 8,192 and ``"cg"`` beyond. Naming a method compiles faster.
        tol: The relative tolerance of ``"cg"``. The default is about 2e-5 in float32, and 4e-11 in
            float64.
        maxiter: The largest number of iterations of ``"cg"``, with the default of ``cg``.
        return_info: Whether to return a ``SolveInfo`` too.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        The solution x, the same on all ranks. It has the structure of ``a``, and each leaf has the
        shape of one row. If ``"cg"`` does not converge, x is NaN. With ``return_info``, the result
        is a pair ``(x, info)``, and x is the best iterate even without convergence. A
        derivative whose own solve by ``"cg"`` fails is NaN in either case.

    Raises:
        ValueError: If the method is unknown, ``b`` is not a vector, or ``a`` lacks a row for each
            entry of ``b``.
        jax.errors.JaxRuntimeError: On all ranks, if ``damping`` differs between them.

    Communication:
        Collective. One small allreduce compares the arguments and counts the rows. Then
        ``"normal"`` takes allreduces of P² and P numbers, and a broadcast. ``"dual"`` takes seven
        allreduces for each 64 rows, which carry about N × P numbers in all. Each iteration of
        ``"cg"`` takes an allgather and a reduce-scatter of P numbers, and a small allreduce.
        ``return_info`` adds an allreduce of P numbers.

    Examples:
        On two ranks, as rank 0 sees it. This fits a line to four points, two on each rank:

        >>> t = jnp.array([0.0, 1.0]) + 2 * mpijax.rank()
        >>> a = {"intercept": jnp.ones(2), "slope": t}
        >>> x = mpijax.linalg.lstsq(a, 1 + 2 * t, method="normal")
        >>> round(float(x["intercept"]), 3), round(float(x["slope"]), 3)
        (1.0, 2.0)
    """
    if not isinstance(method, str) or method not in _METHODS:
        raise ValueError(f"mpijax: method={method!r} must be one of {', '.join(_METHODS)}")
    comm, tree = choose(comm), a
    a, b, layout = _as_matrix(tree, b)
    rows, columns = a.shape
    real = jnp.finfo(a.dtype).dtype
    damping = jnp.array(as_real(damping, "damping"), real)
    # A merged ScaledSum has the largest of the ranks' exponents. So merging sums of zero finds the
    # binary exponents of the largest entries of A (or of the damping's root) and of b.
    sizes = (
        jnp.maximum(
            weight_exponent(a, (0, 1)), exponent_of(jnp.sqrt(abs(lax.stop_gradient(damping))))
        ),
        scale_hint(weight_exponent(b, (0,))),
    )
    total, largest = merge(
        "lstsq",
        comm,
        (Total(jnp.int32(rows)), [ScaledSum(jnp.zeros((), real), size) for size in sizes]),
        remark=f"rows of {_describe_columns(tree)} as {a.dtype}, method={method}",
        agreed=("damping", lax.stop_gradient(damping)),
    )
    # Scale the largest entries to about 1, so that no product leaves the dtype's range.
    a_exponent, b_exponent = (each.exponent for each in largest)
    a, b, damping = (
        scaled(a, -a_exponent),
        scaled(b, -b_exponent),
        scaled(scaled(damping, -a_exponent), -a_exponent),
    )

    def direct(x: Array) -> tuple[Array, SolveInfo]:
        return x, SolveInfo(jnp.isfinite(x).all(), jnp.int32(0), jnp.zeros((), real))

    solvers = {
        "normal": lambda: direct(_solve_normal(a, b, damping, comm)),
        "dual": lambda: direct(solve_dual(a, b, damping, total, comm)),
        "cg": lambda: _solve_by_cg(a, b, damping, tol, maxiter, not return_info, comm),
    }
    if method == "auto":
        tall = "normal" if columns <= _MAX_NORMAL_COLUMNS else "cg"
        x, info = lax.cond(total < columns, solvers["dual"], solvers[tall])
    else:
        x, info = solvers[method]()
    solution = scaled(x, b_exponent - a_exponent)
    if not return_info:
        return layout.unflatten(solution)
    remainder = allreduce(adjoint_times(a, b - matmul(a, x)), comm=comm) - damping * x
    residual = scaled(jnp.linalg.norm(lax.stop_gradient(remainder)), a_exponent + b_exponent)
    return layout.unflatten(solution), info._replace(residual=residual)
