"""Solves damped least-squares problems whose rows are split over the ranks."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays.leaves import PyTree, as_arrays, widened
from .._primitive.eager import public
from .._spmd.axes import choose
from .._spmd.splits import Rows
from ..comm import CommLike
from .columns import Columns
from .problems import Method, Problem, check_method
from .routes import count_rows, solve_problem
from .solving import SolveInfo
from .vectors import row_norms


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
    For stochastic reconfiguration, ``sr`` also does the centring and the weighting. All methods are
    differentiable with respect to ``a``, ``b`` and ``damping``. Below, A has N rows on all ranks
    together, and P columns.

    Args:
        a: This rank's rows of A, of which there may be any number. It is a matrix, or a pytree of
            arrays of shape (rows, ...), such as per-sample gradients.
        b: This rank's entries of b, of shape (rows,), or (rows, k) for k right-hand sides.
        damping: A non-negative number, or a pytree like x with a damping for each entry or leaf. It
            is the same on all ranks, and may be traced. If it is too small for a Cholesky
            factorisation, the direct methods fall back to a truncated eigendecomposition.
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
        shape of one row. For k right-hand sides, the leaves and the fields of ``info`` have a last
        axis of length k. If the solve fails, x is NaN. With ``return_info``, the result is a pair
        ``(x, info)``, and ``"cg"`` returns its best iterate even without convergence. A derivative
        whose own solve fails is NaN in either case.

    Raises:
        ValueError: If the method is unknown, or the shapes of the arguments do not fit together.
        jax.errors.JaxRuntimeError: On all ranks, if ``damping`` differs between them.

    Communication:
        Collective. One small allreduce compares the arguments and counts the rows. Then
        ``"normal"`` reduces a triangle of P² / 2 numbers. ``"dual"`` sends each row once, and
        reduces a triangle of N² / 2 numbers. Each iteration of ``"cg"`` takes an allgather and a
        reduce-scatter of P numbers, and a small allreduce. ``return_info`` adds allreduces of 2 P
        numbers. The manual's page on least squares has the details.

    Examples:
        On two ranks, as rank 0 sees it. This fits a line to four points, two on each rank:

        >>> t = jnp.array([0.0, 1.0]) + 2 * mpijax.rank()
        >>> a = {"intercept": jnp.ones(2), "slope": t}
        >>> x = mpijax.linalg.lstsq(a, 1 + 2 * t, method="normal")
        >>> round(float(x["intercept"]), 3), round(float(x["slope"]), 3)
        (1.0, 2.0)
    """
    check_method(method)
    comm, columns, b = choose(comm), Columns(a, "a"), as_arrays(b, "b")
    if not isinstance(b, Array) or b.ndim not in (1, 2):
        raise ValueError("mpijax: b must be one array, of shape (rows,) or (rows, k)")
    if len(b) != columns.rows:
        raise ValueError(
            f"mpijax: a has an array of shape {jnp.shape(jax.tree.leaves(a)[0])}, but needs "
            f"{len(b)} rows, like b"
        )
    dtype = jnp.result_type(columns.dtype, widened(b))
    damping = columns.damping(damping, dtype)
    remark = f"rows of {columns.describe()} as {dtype}, b{list(b.shape[1:])}, method={method}"
    rows = count_rows("lstsq", len(b), remark, ("damping", damping), comm)

    vectors = lax.expand_dims(b, [0]) if b.ndim == 1 else b.T
    problem = Problem(columns.blocks(dtype), vectors.astype(dtype), None, damping, None)
    found = solve_problem("lstsq", problem, rows, Method(method, return_info, tol, maxiter), comm)
    x = columns.unflatten(found.x.T.reshape(columns.count, *b.shape[1:]))
    if not return_info:
        return x
    details = found.converged, found.iterations, row_norms(lax.stop_gradient(found.residual))
    return x, SolveInfo(*(detail.reshape(b.shape[1:]) for detail in details))
