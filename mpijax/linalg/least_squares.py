"""Damped least squares of rows that are split over the ranks."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from .._arrays.leaves import PyTree, as_arrays, label, widened
from .._arrays.scaling import exponent_of, scaled, weight_exponent
from .._primitive.eager import public
from .._summaries.merging import merge
from .._summaries.records import ScaledSum, Total
from .._summaries.samples import as_real
from ..collectives import allgather, allreduce, bcast, reduce_scatter
from ..comm import Comm, CommLike, resolve
from .dual import solve_dual
from .krylov import cg
from .solving import SolveInfo, solve_hermitian
from .vectors import adjoint_times, leaves_of, matmul

_METHODS = ("auto", "normal", "dual", "cg")

# A program sets memory aside for the branch that it does not take, too.
_MOST_NORMAL_COLUMNS = 8192


def _as_matrix(a: PyTree, b: Any) -> tuple[Array, Array, Callable[[Array], PyTree]]:
    """The leaves side by side, ``b`` in the same dtype, and what turns a solution into a tree."""
    leaves, b = leaves_of(a, "a"), as_arrays(b, "b")
    if not isinstance(b, Array) or b.ndim != 1:
        raise ValueError(
            "mpijax: b must be one array with an entry for each of this rank's rows; solve for "
            "several with jax.vmap"
        )
    for leaf in leaves:
        if leaf.shape[:1] != b.shape:
            raise ValueError(
                f"mpijax: a has an array of shape {leaf.shape}, but needs {len(b)} rows, like b"
            )
    dtype = jnp.result_type(*map(widened, [*leaves, b]))
    sizes = [math.prod(leaf.shape[1:]) for leaf in leaves]
    columns = [x.reshape(len(b), n).astype(dtype) for x, n in zip(leaves, sizes, strict=True)]

    def as_tree(x: Array) -> PyTree:
        parts = zip(lax.split(x, sizes), leaves, strict=True)
        return jax.tree.unflatten(jax.tree.structure(a), [p.reshape(y.shape[1:]) for p, y in parts])

    return lax.concatenate(columns, 1), b.astype(dtype), as_tree


def _layout(a: PyTree) -> str:
    """What the ranks' columns stand for, which they compare."""
    leaves = jax.tree.leaves_with_path(a)
    return ", ".join(f"{label(path)}{list(jnp.shape(leaf)[1:])}" for path, leaf in leaves)


def _gram(a: Array) -> Array:
    """AᴴA. On a CPU, real products are up to three times as fast as a complex one."""
    if not jnp.iscomplexobj(a):
        return matmul(a.T, a)
    mixed = matmul(a.real.T, a.imag)
    return lax.complex(_gram(a.real) + _gram(a.imag), mixed - mixed.T)


def _solve_normal(a: Array, b: Array, damping: Array, comm: Comm) -> Array:
    gram, force = allreduce((_gram(a), adjoint_times(a, b)), comm=comm)
    gram += damping * jnp.eye(len(gram), dtype=a.dtype)
    root = jnp.linalg.cholesky(lax.stop_gradient(gram))
    # JAX's own solve takes a Hermitian matrix for a symmetric one in its backward pass.
    x = solve_hermitian(lambda x: matmul(gram, x), force, lambda y: cho_solve((root, True), y))
    return bcast(x, comm=comm)  # ranks with other cores or threads may have rounded otherwise


def _solve_by_cg(
    a: Array, b: Array, damping: Array, tol: Any, maxiter: Any, comm: Comm
) -> tuple[Array, SolveInfo]:
    """Each rank holds a part of the solution until the end."""
    columns = a.shape[1]

    def whole(part: Array) -> Array:
        return lax.slice_in_dim(allgather(part, tiled=True, comm=comm), 0, columns)

    def back(y: Array) -> Array:
        padded = jnp.pad(adjoint_times(a, y), (0, -columns % comm.size))
        return reduce_scatter(padded, tiled=True, comm=comm)

    def operator(part: Array) -> Array:
        return back(matmul(a, whole(part))) + damping * part

    tol = float(jnp.finfo(a.dtype).eps) ** (2 / 3) if tol is None else tol
    part, info = cg(operator, back(b), tol=tol, maxiter=maxiter, comm=comm)
    return whole(part), info


@public("method", "return_info")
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
    """Gives every rank ``x = (AᴴA + damping)⁻¹ Aᴴb``, where each holds some rows of A and b.

    ``a`` is a matrix, or a pytree whose leaves have the rows first, as per-sample gradients do;
    then ``x`` is a pytree of the same form. This is stochastic reconfiguration. ``method`` is
    ``"normal"``, ``"dual"`` (minSR), ``"cg"``, or ``"auto"`` for the cheapest.

    ``tol`` and ``maxiter`` are for ``"cg"``. If that does not converge, ``x`` is NaN; with
    ``return_info`` it gives the last iterate instead, as ``(x, SolveInfo)``.
    """
    if not isinstance(method, str) or method not in _METHODS:
        raise ValueError(f"mpijax: method={method!r} must be one of {', '.join(_METHODS)}")
    comm, tree = resolve(comm), a
    a, b, as_tree = _as_matrix(tree, b)
    rows, columns = a.shape
    real = jnp.finfo(a.dtype).dtype
    damping = as_real(damping, "damping").astype(real)
    sizes = (
        jnp.maximum(
            weight_exponent(a, (0, 1)), exponent_of(jnp.sqrt(abs(lax.stop_gradient(damping))))
        ),
        weight_exponent(b, (0,)),
    )
    total, largest = merge(
        "lstsq",
        comm,
        (Total(jnp.int32(rows)), [ScaledSum(jnp.zeros((), real), size) for size in sizes]),
        remark=f"rows of {_layout(tree)} as {a.dtype}, method={method}",
        agreed=("damping", lax.stop_gradient(damping)),
    )
    # In units of the largest entries, no product leaves the dtype's range.
    of_a, of_b = (each.exponent for each in largest)
    a, b, damping = scaled(a, -of_a), scaled(b, -of_b), scaled(scaled(damping, -of_a), -of_a)

    def direct(x: Array) -> tuple[Array, SolveInfo]:
        return x, SolveInfo(jnp.isfinite(x).all(), jnp.int32(0), jnp.zeros((), real))

    solvers = {
        "normal": lambda: direct(_solve_normal(a, b, damping, comm)),
        "dual": lambda: direct(solve_dual(a, b, damping, total, comm)),
        "cg": lambda: _solve_by_cg(a, b, damping, tol, maxiter, comm),
    }
    if method == "auto":
        tall = "normal" if columns <= _MOST_NORMAL_COLUMNS else "cg"
        x, info = lax.cond(total < columns, solvers["dual"], solvers[tall])
    else:
        x, info = solvers[method]()
    solution = scaled(x, of_b - of_a)
    if not return_info:
        return as_tree(solution * jnp.where(info.converged, 1, jnp.nan).astype(real))
    left = allreduce(adjoint_times(a, b - matmul(a, x)), comm=comm) - damping * x
    residual = scaled(jnp.linalg.norm(lax.stop_gradient(left)), of_a + of_b)
    return as_tree(solution), info._replace(residual=residual)
