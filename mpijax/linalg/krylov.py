"""Conjugate gradients and GMRES, with few collectives."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays.leaves import PyTree
from .._platform import checks
from ..collectives import allreduce
from ..comm import Comm, CommLike, resolve
from .solving import FlatOperator, Layout, Operator, Pieces, SolveInfo, solve
from .vectors import matmul


def _inner(a: Pieces, b: Pieces) -> Array:
    return jnp.sum(jnp.stack([jnp.sum((x.conj() * y).real) for x, y in zip(a, b, strict=True)]))


def _plus(a: Pieces, factor: Array, b: Pieces) -> Pieces:
    return [x + factor * y for x, y in zip(a, b, strict=True)]


def _cg_cycle(
    comm: Comm,
    layout: Layout,
    operator: FlatOperator,
    precondition: FlatOperator,
    residual: Array,
    goal: Array,
    budget: Array,
) -> tuple[Array, Array, Array]:
    """In the form of Chronopoulos and Gear (1989), whose inner products are all due at once."""

    class State(NamedTuple):
        x: Pieces
        r: Pieces
        direction: Pieces
        image: Pieces  # operator(direction)
        alpha: Array
        gamma: Array
        steps: Array
        goes_on: Array

    def step(s: State) -> State:
        u = layout.split(precondition(layout.join(s.r)))
        w = layout.split(operator(layout.join(u)))
        products = jnp.stack([_inner(s.r, u), _inner(u, w), _inner(s.r, s.r)])
        gamma, delta, square = allreduce(products, comm=comm)
        goes_on = (square > goal**2) & (s.steps < budget)
        beta = jnp.where(s.steps > 0, gamma / s.gamma, 0)
        alpha = gamma / (delta - beta * gamma / s.alpha)
        direction, image = _plus(u, beta, s.direction), _plus(w, beta, s.image)
        # The last pass only learns that it is the last, and may have divided 0 by 0.
        x = [jnp.where(goes_on, x + alpha * d, x) for x, d in zip(s.x, direction, strict=True)]
        r = _plus(s.r, -alpha, image)
        return State(x, r, direction, image, alpha, gamma, s.steps + goes_on, goes_on)

    # Further down, the recurrence describes only its own rounding errors, and then underflows.
    goal = jnp.maximum(goal, jnp.finfo(goal.dtype).eps / 8)
    zeros, one = layout.split(jnp.zeros_like(residual)), jnp.ones_like(goal)
    first = State(
        zeros, layout.split(residual), zeros, zeros, one, one, jnp.int32(0), jnp.bool_(True)
    )
    end = lax.while_loop(lambda s: s.goes_on, step, first)
    return layout.join(end.x), end.steps, end.steps


def _orthogonalise(basis: Array, w: Array, comm: Comm) -> tuple[Array, Array, Array]:
    """Classical Gram-Schmidt, twice, which is as accurate as the modified kind in two collectives.

    Gives what is left of ``w``, its norm, and the components that were taken out.
    """
    first = allreduce(matmul(basis, w.conj()).conj(), comm=comm)
    w = w - matmul(first, basis)
    second, square = allreduce(
        (matmul(basis, w.conj()).conj(), jnp.sum((w.conj() * w).real)), comm=comm
    )
    left = jnp.sqrt(jnp.maximum(square - jnp.sum(abs(second) ** 2), 0))
    return w - matmul(second, basis), left, first + second


def _rotate(rotations: Array, j: Array, top: Array, bottom: Array) -> tuple[Array, Array]:
    """Adds the rotation of rows j and j + 1 that turns (top, bottom) into (length, 0)."""
    length = jnp.hypot(abs(top), bottom)
    divisor = jnp.where(length == 0, 1, length)
    cos, sin = jnp.where(length == 0, 1, top / divisor), bottom / divisor
    upper, lower = rotations[j], rotations[j + 1]
    rows = jnp.stack([cos.conj() * upper + sin * lower, cos * lower - sin * upper])
    return lax.dynamic_update_slice_in_dim(rotations, rows, j, 0), length


def _gmres_cycle(
    restart: int,
    comm: Comm,
    _layout: Layout,
    operator: FlatOperator,
    precondition: FlatOperator,
    residual: Array,
    goal: Array,
    _budget: Array,
) -> tuple[Array, Array, Array]:
    """Preconditioned on the right, so that it minimises the true residual."""

    class State(NamedTuple):
        basis: Array  # orthonormal rows, and then zeros
        rotations: Array  # their product, whose first column is the rotated right-hand side
        triangle: Array
        steps: Array

    def goes_on(s: State) -> Array:
        return (abs(s.rotations[s.steps, 0]) > goal) & (s.steps < restart)

    def step(s: State) -> State:
        j = s.steps
        w, left, components = _orthogonalise(s.basis, operator(precondition(s.basis[j])), comm)
        column = matmul(s.rotations, components)
        rotations, length = _rotate(s.rotations, j, column[j], left)
        column = jnp.where(jnp.arange(restart + 1) < j, column, 0).at[j].set(length)
        row = w * jnp.where(left == 0, 0, 1 / jnp.where(left == 0, 1, left))
        basis = lax.dynamic_update_index_in_dim(s.basis, row, j + 1, 0)
        return State(basis, rotations, s.triangle.at[:, j].set(column[:-1]), j + 1)

    dtype = residual.dtype
    basis = lax.pad(residual[None], jnp.zeros((), dtype), [(0, restart, 0), (0, 0, 0)])
    first = State(
        basis, jnp.eye(restart + 1, dtype=dtype), jnp.zeros((restart, restart), dtype), jnp.int32(0)
    )
    end = lax.while_loop(goes_on, step, first)
    unused = jnp.diagonal(end.triangle) == 0
    weights = jax.scipy.linalg.solve_triangular(
        end.triangle + jnp.diag(unused).astype(dtype), jnp.where(unused, 0, end.rotations[:-1, 0])
    )
    return precondition(matmul(jnp.pad(weights, (0, 1)), end.basis)), end.steps, jnp.int32(1)


def cg(
    operator: Operator,
    b: PyTree,
    x0: PyTree = None,
    *,
    tol: float = 1e-5,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: Operator | None = None,
    comm: CommLike = None,
) -> tuple[PyTree, SolveInfo]:
    """Solves ``operator(x) = b`` for a Hermitian, positive definite operator. Gives ``(x, info)``.

    Each rank holds its own part of ``b`` and ``x``. The operator, and its approximate inverse
    ``M``, are linear functions that may communicate. It stops at a residual of
    ``max(tol * norm(b), atol)``, after ``maxiter`` iterations (ten for each unknown by default), or
    when rounding stops all progress; ``info.converged`` says whether it was the first. An iteration
    takes one collective besides the operator's. Derivatives are implicit, with the same ``tol``.
    """
    comm = resolve(comm)
    return solve(
        functools.partial(_cg_cycle, comm),
        operator,
        b,
        x0,
        tol,
        atol,
        maxiter,
        M,
        comm,
        is_hermitian=True,
    )


def gmres(
    operator: Operator,
    b: PyTree,
    x0: PyTree = None,
    *,
    tol: float = 1e-5,
    atol: float = 0.0,
    restart: int = 20,
    maxiter: int | None = None,
    M: Operator | None = None,
    comm: CommLike = None,
) -> tuple[PyTree, SolveInfo]:
    """Like ``cg``, for any invertible operator. An iteration takes two collectives.

    It keeps ``restart + 1`` vectors, and starts again after ``restart`` iterations. As in SciPy,
    ``maxiter`` counts those starts, and ``info.iterations`` the iterations within them.
    """
    comm = resolve(comm)
    cycle = functools.partial(_gmres_cycle, checks.within(restart, "restart", 1, 2**15), comm)
    return solve(cycle, operator, b, x0, tol, atol, maxiter, M, comm)
