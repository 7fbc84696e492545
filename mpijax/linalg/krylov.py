"""The conjugate gradient method and GMRES, in forms that need few collectives per iteration.

Each method is written as a ``Cycle``. solving.py adds the restarts and the derivatives.
"""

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
    """Returns this rank's contribution to the real part of the inner product."""
    return jnp.sum(jnp.stack([jnp.sum((x.conj() * y).real) for x, y in zip(a, b, strict=True)]))


def _axpy(a: Pieces, factor: Array, b: Pieces) -> Pieces:
    return [x + factor * y for x, y in zip(a, b, strict=True)]


def _cg_cycle(
    comm: Comm,
    layout: Layout,
    operator: FlatOperator,
    precondition: FlatOperator,
    residual: Array,
    target: Array,
    budget: Array,
) -> tuple[Array, Array, Array]:
    """Runs conjugate gradients until the residual's norm reaches ``target``. It is a ``Cycle``.

    It uses the recurrence of Chronopoulos and Gear (1989) rather than the textbook's, because all
    inner products of an iteration then fit in one allreduce.
    """

    class State(NamedTuple):
        x: Pieces
        r: Pieces
        direction: Pieces
        image: Pieces  # This equals operator(direction).
        alpha: Array
        gamma: Array
        steps: Array
        continues: Array

    def step(s: State) -> State:
        u = layout.split(precondition(layout.join(s.r)))
        w = layout.split(operator(layout.join(u)))
        products = jnp.stack([_inner(s.r, u), _inner(u, w), _inner(s.r, s.r)])
        gamma, delta, square = allreduce(products, comm=comm)
        continues = (square > target**2) & (s.steps < budget)
        beta = jnp.where(s.steps > 0, gamma / s.gamma, 0)
        alpha = gamma / (delta - beta * gamma / s.alpha)
        direction, image = _axpy(u, beta, s.direction), _axpy(w, beta, s.image)
        # Leave x unchanged in the last pass. That pass only detects that the loop is over, and may
        # have divided 0 by 0.
        x = [jnp.where(continues, x + alpha * d, x) for x, d in zip(s.x, direction, strict=True)]
        r = _axpy(s.r, -alpha, image)
        return State(x, r, direction, image, alpha, gamma, s.steps + continues, continues)

    # Stop near machine precision. Below that, the updated residual reflects only rounding errors,
    # and eventually underflows.
    target = jnp.maximum(target, jnp.finfo(target.dtype).eps / 8)
    zeros, one = layout.split(jnp.zeros_like(residual)), jnp.ones_like(target)
    first = State(
        zeros, layout.split(residual), zeros, zeros, one, one, jnp.int32(0), jnp.bool_(True)
    )
    end = lax.while_loop(lambda s: s.continues, step, first)
    return layout.join(end.x), end.steps, end.steps


def _orthogonalise(basis: Array, w: Array, comm: Comm) -> tuple[Array, Array, Array]:
    """Orthogonalises ``w`` against the rows of ``basis``, in two allreduces.

    It applies classical Gram-Schmidt twice. That is as accurate as modified Gram-Schmidt, which
    would need an allreduce for each row. Returns the remainder of ``w``, the remainder's norm, and
    the components that were removed.
    """
    first = allreduce(matmul(basis, w.conj()).conj(), comm=comm)
    w = w - matmul(first, basis)
    second, square = allreduce(
        (matmul(basis, w.conj()).conj(), jnp.sum((w.conj() * w).real)), comm=comm
    )
    left = jnp.sqrt(jnp.maximum(square - jnp.sum(abs(second) ** 2), 0))
    return w - matmul(second, basis), left, first + second


def _rotate(rotations: Array, j: Array, top: Array, bottom: Array) -> tuple[Array, Array]:
    """Applies the Givens rotation that turns (top, bottom) into (length, 0) to rows j and j + 1.

    Returns the updated ``rotations``, and the length.
    """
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
    target: Array,
    _budget: Array,
) -> tuple[Array, Array, Array]:
    """Runs up to ``restart`` iterations of GMRES. It is a ``Cycle``, and does one unit of work.

    The preconditioner is applied on the right, so that the method minimises the true residual.
    """

    class State(NamedTuple):
        basis: Array  # The Krylov basis has orthonormal rows, followed by rows of zeros.
        # This is the product of all Givens rotations so far. Its first column is the rotated
        # right-hand side.
        rotations: Array
        triangle: Array  # The rotations turn the Hessenberg matrix into this upper triangle.
        steps: Array

    def continues(s: State) -> Array:
        return (abs(s.rotations[s.steps, 0]) > target) & (s.steps < restart)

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
    end = lax.while_loop(continues, step, first)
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
    """Solves ``operator(x) = b`` by the conjugate gradient method.

    This is ``scipy.sparse.linalg.cg`` for vectors that are split over the ranks. It stops when the
    residual's norm is at most ``max(tol * norm(b), atol)``, after ``maxiter`` iterations, or when
    rounding prevents further progress. It does not raise if it fails to converge, so check
    ``info.converged``.

    Derivatives are implicit: each is another solve, from zero, with the same ``tol`` and
    ``maxiter``.

    Args:
        operator: A linear, Hermitian, positive definite function that maps this rank's part of a
            vector to its part of the product. It may communicate. If it is complex, JAX must be
            able to transpose it.
        b: This rank's part of the right-hand side: an array, or a pytree of arrays.
        x0: This rank's part of the initial guess, like ``b``. The default is zero.
        tol: The tolerance relative to ``norm(b)``, the same on all ranks.
        atol: The absolute tolerance, the same on all ranks.
        maxiter: The largest number of iterations, the same on all ranks. The default is ten times
            the number of unknowns on all ranks.
        M: The preconditioner, a linear function that approximates the inverse of ``operator``. It
            may communicate.
        comm: The communicator. The default is the world.

    Returns:
        A pair ``(x, info)``: this rank's part of the solution, with the structure and shapes of
        ``b``, and a ``SolveInfo``.

    Raises:
        TypeError: If ``operator`` or ``M`` is not callable, or if ``b`` is real and their result or
            ``x0`` is complex.
        ValueError: If their result or ``x0`` differs from ``b`` in structure or shapes.

    Communication:
        Collective: one allreduce of three numbers in each iteration, besides the calls of
        ``operator`` and ``M``. A few more small allreduces compare the arguments and compute the
        true residual.

    Examples:
        On two ranks, each with two rows of a diagonal matrix, as rank 0 sees it:

        >>> diagonal = jnp.array([1.0, 2.0]) + 2 * mpijax.rank()
        >>> x, info = mpijax.linalg.cg(lambda v: diagonal * v, jnp.ones(2))
        >>> [round(entry, 3) for entry in x.tolist()], bool(info.converged)
        ([1.0, 0.5], True)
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
    """Solves ``operator(x) = b`` for any invertible operator, by restarted GMRES.

    This is ``scipy.sparse.linalg.gmres`` for vectors that are split over the ranks. It stops and is
    differentiated as ``cg`` is. It does not raise if it fails to converge, so check
    ``info.converged``.

    Args:
        operator: A linear, invertible function that maps this rank's part of a vector to its part
            of the product. It may communicate, and JAX must be able to transpose it.
        b: This rank's part of the right-hand side: an array, or a pytree of arrays.
        x0: This rank's part of the initial guess, like ``b``. The default is zero.
        tol: The tolerance relative to ``norm(b)``, the same on all ranks.
        atol: The absolute tolerance, the same on all ranks.
        restart: The number of iterations in a cycle, after which the method restarts. It stores
            ``restart + 1`` vectors.
        maxiter: The largest number of cycles, as in SciPy, and the same on all ranks. The default
            is ten times the number of unknowns on all ranks.
        M: The preconditioner, a linear function that approximates the inverse of ``operator``. It
            is applied on the right. It may communicate, and JAX must be able to transpose it.
        comm: The communicator. The default is the world.

    Returns:
        A pair ``(x, info)``: this rank's part of the solution, with the structure and shapes of
        ``b``, and a ``SolveInfo``. ``info.iterations`` counts the iterations of all cycles.

    Raises:
        TypeError: If ``operator`` or ``M`` is not callable, or if ``b`` is real and their result or
            ``x0`` is complex.
        ValueError: If their result or ``x0`` differs from ``b`` in structure or shapes.

    Communication:
        Collective: two allreduces of about ``restart`` numbers in each iteration, besides the calls
        of ``operator`` and ``M``. A few more small allreduces compare the arguments and compute the
        true residual after each cycle.

    Examples:
        On two ranks, each with two rows of an indefinite diagonal matrix, as rank 0 sees it:

        >>> diagonal = jnp.array([1.0, -2.0]) * (1 + mpijax.rank())
        >>> x, info = mpijax.linalg.gmres(lambda v: diagonal * v, jnp.ones(2))
        >>> [round(entry, 3) for entry in x.tolist()], bool(info.converged)
        ([1.0, -0.5], True)
    """
    comm = resolve(comm)
    cycle = functools.partial(_gmres_cycle, checks.within(restart, "restart", 1, 2**15), comm)
    return solve(cycle, operator, b, x0, tol, atol, maxiter, M, comm)
