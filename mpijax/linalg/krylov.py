"""The conjugate gradient method and GMRES, in forms that need few collectives per iteration.

Each method is a ``Cycle``. restarts.py adds the restarts, and solving.py adds the derivatives.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays.leaves import PyTree
from .._platform import checks
from .._spmd import loops
from .._spmd.axes import AnyComm
from ..collectives import allreduce
from ..comm import CommLike
from .nullspaces import local_components
from .restarts import System, is_clearly_below
from .solving import Layout, Nullspace, Operator, Pieces, SolveInfo, solve
from .vectors import matmul

# The squared residual of CG can rise above its minimum by at most the condition number. A rise of
# this much divided by the machine epsilon suggests that the operator is singular.
_SUSPICIOUS_RISE = 0.01


def _inner(a: Pieces, b: Pieces) -> Array:
    """Returns this rank's contribution to the real part of the inner product."""
    return jnp.sum(jnp.stack([jnp.sum((x.conj() * y).real) for x, y in zip(a, b, strict=True)]))


def _axpy(a: Pieces, factor: Array, b: Pieces) -> Pieces:
    return [x + factor * y for x, y in zip(a, b, strict=True)]


def _select(condition: Array, a: Pieces, b: Pieces) -> Pieces:
    return [lax.select(condition, x, y) for x, y in zip(a, b, strict=True)]


class _Divergence(NamedTuple):
    """The scalars from which CG sees that it diverges. Norms are those of the preconditioner.

    If a singular system has no solution, the residual falls, and then rises steeply while x grows
    along the null space. Rounding errors then part the updated residual from the true residual. A
    rise alone is no reason to stop, because an ill-conditioned system can recover from it.
    """

    least: Array  # This is the squared residual of the best iterate.
    has_risen: Array  # This says whether the residual has risen suspiciously since that iterate.
    operator_norm: Array  # This is the largest Rayleigh quotient so far.
    direction_square: Array
    distance: Array  # This is the sum of the steps' lengths, which bounds the norm of x.

    def after(
        self, is_best: Array, gamma: Array, delta: Array, alpha: Array, beta: Array
    ) -> "_Divergence":
        """Returns the scalars after an iteration that had these coefficients."""
        eps = jnp.finfo(gamma.dtype).eps
        least = jnp.where(is_best, abs(gamma), self.least)
        has_risen = ~is_best & (self.has_risen | (eps * abs(gamma) > _SUSPICIOUS_RISE * least))
        square = abs(gamma) + beta**2 * self.direction_square
        return _Divergence(
            least,
            has_risen,
            jnp.maximum(self.operator_norm, abs(delta / gamma)),
            square,
            self.distance + abs(alpha) * jnp.sqrt(square),
        )

    def is_hopeless(self) -> Array:
        """Returns whether the rounding errors in ``operator(x)`` may exceed the best residual."""
        error = jnp.finfo(self.least.dtype).eps * self.operator_norm * self.distance
        return self.has_risen & (error > jnp.sqrt(self.least))


def cg_cycle(
    comm: AnyComm, layout: Layout, system: System, residual: Array, target: Array, budget: Array
) -> tuple[Array, Array, Array]:
    """Runs conjugate gradients until the residual's norm reaches ``target``. It is a ``Cycle``.

    It uses the recurrence of Chronopoulos and Gear (1989) rather than the textbook's, because all
    inner products of an iteration then fit in one allreduce.
    """
    null = system.left

    class State(NamedTuple):
        x: Pieces
        r: Pieces
        direction: Pieces
        image: Pieces  # This equals operator(direction).
        best: Pieces  # This is the iterate with the smallest residual.
        least: Array  # This is the squared residual of `best`.
        has_gained: Array  # This says whether `best` is a later iterate than the start.
        square: Array  # This is the squared residual of the iterate that was examined last.
        alpha: Array
        gamma: Array
        divergence: _Divergence
        steps: Array
        continues: Array

    def step(s: State) -> State:
        r, flat = s.r, layout.join(s.r)
        u = layout.split(system.precondition(flat))
        w = layout.split(system.operator(layout.join(u)))
        products = jnp.stack([_inner(r, u), _inner(u, w), _inner(r, r)])
        if null is None:
            gamma, delta, square = allreduce(products, comm=comm)
        else:
            # Remove the components along the null space that the last step's rounding added.
            (gamma, delta, square), stray = allreduce(
                (products, local_components(null, flat)), comm=comm
            )
            r = layout.split(flat - matmul(stray, null))
        beta = jnp.where(s.steps > 0, gamma / s.gamma, 0)
        alpha = gamma / (delta - beta * gamma / s.alpha)
        # After a suspicious rise, a small gain may be an artefact of rounding. Require a residual
        # four times smaller then.
        is_best = square < jnp.where(s.divergence.has_risen, s.least / 16, s.least)
        is_best |= square <= target**2
        divergence = s.divergence.after(is_best, gamma, delta, alpha, beta)
        continues = (square > target**2) & (s.steps < budget) & ~divergence.is_hopeless()
        continues &= jnp.isfinite(alpha)
        direction, image = _axpy(u, beta, s.direction), _axpy(w, beta, s.image)
        # Leave x unchanged in the last pass. That pass only detects that the loop is over, and may
        # have divided 0 by 0.
        x = _select(continues, _axpy(s.x, alpha, direction), s.x)
        return State(
            x,
            _axpy(r, -alpha, image),
            direction,
            image,
            _select(is_best, s.x, s.best),
            jnp.where(is_best, square, s.least),
            s.has_gained | (is_best & (s.steps > 0)),
            square,
            alpha,
            gamma,
            divergence,
            s.steps + continues,
            continues,
        )

    # Stop near machine precision. Below that, the updated residual reflects only rounding errors,
    # and eventually underflows.
    target = jnp.maximum(target, jnp.finfo(target.dtype).eps / 8)
    zeros, zero = layout.split(jnp.zeros_like(residual)), jnp.zeros_like(target)
    first = State(
        x=zeros,
        r=layout.split(residual),
        direction=zeros,
        image=zeros,
        best=zeros,
        least=zero + jnp.inf,
        has_gained=jnp.bool_(False),
        square=zero,
        alpha=zero + 1,
        gamma=zero + 1,
        divergence=_Divergence(zero, jnp.bool_(False), zero, zero, zero),
        steps=jnp.int32(0),
        continues=jnp.bool_(True),
    )
    end = loops.while_loop(lambda s: s.continues, step, first)
    # The residual often rises at first, although the error falls. If the budget ends before any
    # iterate beats the start, shorten the last iterate so that it does. This factor is the best one
    # if the two residuals are orthogonal, as they are without a preconditioner.
    is_early = (end.steps >= budget) & ~end.has_gained & ~end.divergence.has_risen
    shortened = layout.join(end.x) * (1 / (1 + end.square))
    is_early &= jnp.isfinite(end.square)
    return lax.select(is_early, shortened, layout.join(end.best)), end.steps, end.steps


def _orthogonalise(basis: Array, w: Array, comm: AnyComm) -> tuple[Array, Array, Array]:
    """Orthogonalises ``w`` against the rows of ``basis``, in two allreduces.

    It applies classical Gram-Schmidt twice. That is as accurate as modified Gram-Schmidt, which
    would need an allreduce for each row. Returns the remainder of ``w``, the remainder's norm, and
    the components that were removed.
    """
    first = allreduce(local_components(basis, w), comm=comm)
    w = w - matmul(first, basis)
    second, square = allreduce(
        (local_components(basis, w), jnp.sum((w.conj() * w).real)), comm=comm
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


def _best_weights(triangle: Array, rotated: Array) -> Array:
    """Returns the weights of the Krylov basis in the iterate that has the smallest residual.

    ``rotated`` is the rotated right-hand side. In exact arithmetic the last iterate is the best.
    But if the operator is singular, late iterates have huge weights, whose rounding errors outweigh
    the gain. So this computes all iterates, and adds each iterate's rounding error to its residual.
    """
    size = len(triangle)
    unused = jnp.diagonal(triangle) == 0
    # Column k has the weights after k iterations.
    is_included = jnp.arange(size)[:, None] < jnp.arange(size + 1)
    is_included &= ~unused[:, None]
    weights = jax.scipy.linalg.solve_triangular(
        triangle + jnp.diag(unused).astype(triangle.dtype),
        jnp.where(is_included, rotated[:-1, None], 0),
    )
    remainders = jnp.where(jnp.pad(is_included, ((0, 1), (0, 0))), 0, rotated[:, None])
    terms = jnp.linalg.norm(triangle, axis=0)[:, None] * weights
    rounding = jnp.finfo(triangle.dtype).eps * jnp.linalg.norm(terms, axis=0)
    residuals = jnp.linalg.norm(remainders, axis=0) + rounding
    residuals = jnp.where(jnp.isnan(residuals), jnp.inf, residuals)
    # Take the first of the iterates that are equally good, because its weights are the smallest.
    return weights[:, jnp.argmax(~is_clearly_below(residuals.min(), residuals))]


def _gmres_cycle(
    restart: int,
    comm: AnyComm,
    _layout: Layout,
    system: System,
    residual: Array,
    target: Array,
    _budget: Array,
) -> tuple[Array, Array, Array]:
    """Runs up to ``restart`` iterations of GMRES. It is a ``Cycle``, and does one unit of work.

    The preconditioner is applied on the right, so that the method minimises the true residual.
    """

    class State(NamedTuple):
        # The Krylov basis has orthonormal rows, followed by rows of zeros. The left null space
        # comes last, so that the orthogonalisation also projects it out.
        basis: Array
        # This is the product of all Givens rotations so far. Its first column is the rotated
        # right-hand side.
        rotations: Array
        triangle: Array  # The rotations turn the Hessenberg matrix into this upper triangle.
        steps: Array

    def continues(s: State) -> Array:
        return (abs(s.rotations[s.steps, 0]) > target) & (s.steps < restart)

    def step(s: State) -> State:
        j = s.steps
        w = system.operator(system.precondition(s.basis[j]))
        w, left, components = _orthogonalise(s.basis, w, comm)
        column = matmul(s.rotations, components[: restart + 1])
        rotations, length = _rotate(s.rotations, j, column[j], left)
        column = jnp.where(jnp.arange(restart + 1) < j, column, 0).at[j].set(length)
        row = w * jnp.where(left == 0, 0, 1 / jnp.where(left == 0, 1, left))
        basis = lax.dynamic_update_index_in_dim(s.basis, row, j + 1, 0)
        return State(basis, rotations, s.triangle.at[:, j].set(column[:-1]), j + 1)

    dtype = residual.dtype
    basis = lax.pad(residual[None], jnp.zeros((), dtype), [(0, restart, 0), (0, 0, 0)])
    if system.left is not None:
        basis = lax.concatenate([basis, system.left], 0)
    first = State(
        basis, jnp.eye(restart + 1, dtype=dtype), jnp.zeros((restart, restart), dtype), jnp.int32(0)
    )
    end = loops.while_loop(continues, step, first)
    weights = jnp.pad(_best_weights(end.triangle, end.rotations[:, 0]), (0, len(basis) - restart))
    return system.precondition(matmul(weights, end.basis)), end.steps, jnp.int32(1)


def cg(
    operator: Operator,
    b: PyTree,
    x0: PyTree = None,
    *,
    tol: float = 1e-5,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: Operator | None = None,
    nullspace: Nullspace = None,
    comm: CommLike = None,
) -> tuple[PyTree, SolveInfo]:
    """Solves ``operator(x) = b`` by the conjugate gradient method.

    This is ``scipy.sparse.linalg.cg`` for vectors that are split over the ranks. It stops when the
    residual's norm is at most ``max(tol * norm(b), atol)``, after ``maxiter`` iterations, or when
    rounding prevents further progress. It does not raise if it fails to converge, so check
    ``info.converged``. It then returns the iterate with the smallest residual, which is never worse
    than the initial guess. If the residuals are mere rounding errors, it returns the last iterate.

    Derivatives are implicit: each is another solve, from zero, with the same ``tol``. That solve
    may take ``maxiter`` iterations plus the default number. If it reaches neither ``tol`` nor the
    limit that rounding sets, the derivative is NaN on all ranks. With ``tol=0``, and without
    ``atol`` and ``x0``, a derivative's solve is instead truncated at ``maxiter``, like the first.

    Args:
        operator: A linear, Hermitian, positive definite function that maps this rank's part of a
            vector to its part of the product. With ``nullspace``, it may be semidefinite. It may
            communicate. If it is complex, JAX must be able to transpose it.
        b: This rank's part of the right-hand side: an array, or a pytree of arrays.
        x0: This rank's part of the initial guess, like ``b``. The default is zero.
        tol: The tolerance relative to ``norm(b)``, the same on all ranks.
        atol: The absolute tolerance, the same on all ranks.
        maxiter: The largest number of iterations, the same on all ranks. The default is ten times
            the number of unknowns on all ranks.
        M: The preconditioner, a linear function that approximates the inverse of ``operator``. It
            may communicate.
        nullspace: The null space of a singular operator: ``"constant"`` for the vector of ones, or
            a sequence of vectors like ``b`` that span it. They need not be orthonormal. ``b`` is
            projected off them, and the result is the solution of least norm, ``pinv(A) @ b``.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        A pair ``(x, info)``: this rank's part of the solution, with the structure and shapes of
        ``b``, and a ``SolveInfo``.

    Raises:
        TypeError: If ``operator`` or ``M`` is not callable, or if ``b`` is real and their result,
            ``x0`` or a null vector is complex.
        ValueError: If their result, ``x0`` or a null vector differs from ``b`` in structure or
            shapes.

    Communication:
        Collective: one allreduce of three numbers in each iteration, besides the calls of
        ``operator`` and ``M``. Each null vector adds a number. A few more small allreduces compare
        the arguments, project off the null space and compute the true residual.

    Examples:
        On two ranks, each with two rows of a diagonal matrix, as rank 0 sees it:

        >>> diagonal = jnp.array([1.0, 2.0]) + 2 * mpijax.rank()
        >>> x, info = mpijax.linalg.cg(lambda v: diagonal * v, jnp.ones(2))
        >>> [round(entry, 3) for entry in x.tolist()], bool(info.converged)
        ([1.0, 0.5], True)
    """
    return solve(
        cg_cycle,
        operator,
        b,
        x0,
        tol=tol,
        atol=atol,
        maxiter=maxiter,
        M=M,
        nullspace=nullspace,
        comm=comm,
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
    nullspace: Nullspace = None,
    comm: CommLike = None,
) -> tuple[PyTree, SolveInfo]:
    """Solves ``operator(x) = b`` for a general operator, by restarted GMRES.

    This is ``scipy.sparse.linalg.gmres`` for vectors that are split over the ranks. It stops and is
    differentiated as ``cg`` is. It does not raise if it fails to converge, so check
    ``info.converged``.

    Args:
        operator: A linear function that maps this rank's part of a vector to its part of the
            product. It must be invertible, unless ``nullspace`` is given. It may communicate, and
            JAX must be able to transpose it.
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
        nullspace: The vectors that a singular operator maps to zero, as for ``cg``. The result is
            ``pinv(A) @ b``. If the operator's adjoint has a different null space, finding that
            takes another solve for each vector. No null vector may lie in the operator's range.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        A pair ``(x, info)``: this rank's part of the solution, with the structure and shapes of
        ``b``, and a ``SolveInfo``. ``info.iterations`` counts the iterations of all cycles.

    Raises:
        TypeError: If ``operator`` or ``M`` is not callable, or if ``b`` is real and their result,
            ``x0`` or a null vector is complex.
        ValueError: If their result, ``x0`` or a null vector differs from ``b`` in structure or
            shapes.

    Communication:
        Collective: two allreduces of about ``restart`` numbers in each iteration, besides the calls
        of ``operator`` and ``M``. A few more small allreduces compare the arguments, project off
        the null space and compute the true residual after each cycle.

    Examples:
        On two ranks, each with two rows of an indefinite diagonal matrix, as rank 0 sees it:

        >>> diagonal = jnp.array([1.0, -2.0]) * (1 + mpijax.rank())
        >>> x, info = mpijax.linalg.gmres(lambda v: diagonal * v, jnp.ones(2))
        >>> [round(entry, 3) for entry in x.tolist()], bool(info.converged)
        ([1.0, -0.5], True)
    """
    cycle = functools.partial(_gmres_cycle, checks.within(restart, "restart", 1, 2**15))
    return solve(
        cycle,
        operator,
        b,
        x0,
        tol=tol,
        atol=atol,
        maxiter=maxiter,
        M=M,
        nullspace=nullspace,
        comm=comm,
    )
