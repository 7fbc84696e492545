"""Solves a least-squares problem with XLA's own operations and mpijax's collectives.

This route serves GPUs, sharded programs and all derivatives. with_blas.py has the faster route for
values among MPI's ranks on CPUs.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays.scale_hints import scale_hint
from .._arrays.scaling import exponent_of, scaled, scaled_far, weight_exponent
from .._ops.gram import local_gram
from .._spmd.axes import AnyComm, AxisComm
from .._summaries.merging import merge
from .._summaries.records import ScaledSum, Total
from ..collectives import allgather, allreduce, alltoall, bcast, reduce_scatter
from .dual import solve_dual
from .factorisations import solve_whole
from .grams import sum_hermitian
from .krylov import cg_cycle
from .problems import MAX_WHOLE_ORDER, Method, Problem, Solution
from .solving import solve
from .vectors import adjoint_times, matmul

# A solver returns the solution, whether it converged, and its number of iterations.
Outcome = tuple[Array, Array, Array]


def _matrix_of(problem: Problem, comm: AnyComm) -> Array:
    """Returns this rank's rows of A."""
    a = lax.concatenate(problem.blocks, 1)
    if (weights := problem.weights) is not None:
        a = jnp.where(weights[:, None] != 0, a, 0)
        mean = allreduce(matmul(weights**2, a), comm=comm)
        # Correct the rounding error of the mean, so that a constant column becomes exactly zero.
        mean += allreduce(lax.stop_gradient(matmul(weights**2, a - mean)), comm=comm)
        a = weights[:, None] * (a - mean)
    if problem.splits_complex:
        a = lax.concatenate([a.real, a.imag], 1).reshape(2 * len(a), a.shape[1])
    return a


def _solve_normal(a: Array, b: Array, damping: Array, comm: AnyComm) -> Array:
    """Solves the normal equations, which every rank factorises."""
    # Use two calls, so that JAX sees that the matrix does not depend on `b`, and can transpose.
    gram, rhs = sum_hermitian(local_gram(a, False), comm), allreduce(adjoint_times(a, b), comm=comm)
    x = solve_whole(gram + jnp.diag(jnp.broadcast_to(damping, len(gram))), rhs)
    # Broadcast rank 0's solution, because ranks with other processors or numbers of threads may
    # have rounded differently.
    return bcast(x, comm=comm)


def _solve_dual_whole(a: Array, b: Array, damping: Array, comm: AxisComm) -> Array:
    """Solves the dual form, which every shard factorises. All shards have the same number of rows.

    Each shard receives all rows of an equal share of the columns, and computes their term of AAᴴ.
    """
    padded = jnp.pad(a, [(0, 0), (0, -a.shape[1] % comm.size)])
    share = alltoall(padded, split_axis=1, concat_axis=0, tiled=True, comm=comm)
    gram = sum_hermitian(local_gram(share, True), comm)
    gram += jnp.diag(jnp.broadcast_to(damping, len(gram)))
    y = solve_whole(gram, allgather(b, tiled=True, comm=comm))
    return allgather(adjoint_times(share, y), tiled=True, comm=comm)[: a.shape[1]]


def _solve_dual(a: Array, b: Array, damping: Array, rows: Array | int, comm: AnyComm) -> Array:
    """Solves the dual form. ``rows`` is the number of rows on all ranks."""
    if damping.ndim:  # Scale the columns, so that they all have the least damping.
        least = lax.stop_gradient(damping.min())
        is_undamped = jnp.all(damping == 0)
        # Without any damping, the solution has no derivative by one column's damping. The root
        # makes that derivative NaN.
        ratios = jnp.where(is_undamped, 1 + jnp.sqrt(damping), damping)
        ratios /= jnp.where(is_undamped, 1, least)
        scales = jnp.where((least > 0) | is_undamped, lax.rsqrt(ratios), jnp.nan)
        return scales * _solve_dual(a * scales, b, least, rows, comm)
    if isinstance(comm, AxisComm) and 0 < rows <= MAX_WHOLE_ORDER:
        return _solve_dual_whole(a, b, damping, comm)
    return solve_dual(a, b, damping, jnp.asarray(rows, jnp.int32), comm)


def _solve_by_cg(a: Array, b: Array, damping: Array, method: Method, comm: AnyComm) -> Outcome:
    """Solves the normal equations by conjugate gradients, without forming AᴴA.

    Each rank holds one part of the solution, and the parts are gathered at the end.
    """
    columns = a.shape[1]
    padding = (0, -columns % comm.size)
    if damping.ndim:
        damping = jnp.pad(damping, padding).reshape(comm.size, -1)[comm.rank]

    def whole(part: Array) -> Array:
        return lax.slice_in_dim(allgather(part, tiled=True, comm=comm), 0, columns)

    def back(y: Array) -> Array:
        return reduce_scatter(jnp.pad(adjoint_times(a, y), padding), tiled=True, comm=comm)

    part, info = solve(
        cg_cycle,
        lambda part: back(matmul(a, whole(part))) + damping * part,
        back(b),
        tol=float(jnp.finfo(a.dtype).eps) ** (2 / 3) if method.tol is None else method.tol,
        maxiter=method.maxiter,
        comm=comm,
        is_hermitian=True,
        must_converge=not method.has_details,
    )
    return whole(part), info.converged, info.iterations


def _exponents(
    a: Array, b: Array, damping: Array, comm: AnyComm
) -> tuple[Array | int, Array, Array]:
    """Returns the rows on all ranks, and the binary exponents of the largest entries of A and b.

    The root of the damping counts as an entry of A.
    """
    root = jnp.sqrt(abs(lax.stop_gradient(damping)).min(initial=jnp.inf))
    of_a = jnp.maximum(weight_exponent(a, (0, 1)), exponent_of(root))
    # A merged ScaledSum has the largest of the ranks' exponents, so these sums are of zeros.
    sizes = [
        ScaledSum(jnp.zeros(size.shape, damping.dtype), size)
        for size in (of_a, scale_hint(weight_exponent(b, (1,))))
    ]
    rows, (for_a, for_b) = merge("lstsq", comm, (Total(jnp.int32(len(a))), sizes))
    is_static = isinstance(comm, AxisComm)
    return len(a) * comm.size if is_static else rows, for_a.exponent, for_b.exponent[:, None]


def solve_with_xla(problem: Problem, method: Method, comm: AnyComm) -> Solution:
    """Solves the problem collectively."""
    a, b, prior = _matrix_of(problem, comm), problem.b, problem.prior
    rest = b if prior is None else b - matmul(prior, a.T)
    # Scale the largest entries to about 1, so that no product leaves the dtype's range.
    rows, a_exponent, b_exponent = _exponents(a, rest, problem.damping, comm)
    a, rest = scaled(a, -a_exponent), scaled(rest, -b_exponent)
    damping = scaled(scaled(problem.damping, -a_exponent), -a_exponent)

    def direct(x: Array) -> Outcome:
        return x, jnp.isfinite(x).all(), jnp.int32(0)

    def solve_one(b: Array) -> Outcome:
        solvers = {
            "normal": lambda: direct(_solve_normal(a, b, damping, comm)),
            "dual": lambda: direct(_solve_dual(a, b, damping, rows, comm)),
            "cg": lambda: _solve_by_cg(a, b, damping, method, comm),
        }
        if method.name != "auto":
            return solvers[method.name]()
        tall = solvers["normal" if problem.columns <= MAX_WHOLE_ORDER else "cg"]
        if isinstance(is_dual := problem.prefers_dual(rows), bool):
            return solvers["dual"]() if is_dual else tall()
        return lax.cond(is_dual, solvers["dual"], tall)

    if len(rest) == 1:
        z, converged, iterations = (
            lax.expand_dims(y, [0]) for y in solve_one(lax.squeeze(rest, [0]))
        )
    else:
        z, converged, iterations = jax.vmap(solve_one)(rest)
    x = scaled_far(z, b_exponent - a_exponent)
    force = residual = lax.slice_in_dim(x, 0, 0, axis=1)
    if method.has_details:
        local = adjoint_times(a, b), adjoint_times(a, rest - matmul(z, a.T))
        force, residual = allreduce(local, comm=comm)
        force = scaled(force, a_exponent)
        residual = scaled_far(residual - damping * z, a_exponent + b_exponent)
    return Solution(x if prior is None else x + prior, force, residual, converged, iterations)
