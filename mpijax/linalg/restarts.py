"""The outer loop of the iterative solvers, which restarts a method and judges its result."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._spmd import loops
from .._spmd.axes import AnyComm
from ..collectives import allreduce
from .nullspaces import Basis, project, project_accurately
from .vectors import norm

FlatOperator = Callable[[Array], Array]

# A residual of up to this many times its own rounding error is as small as the arithmetic allows.
_ROUNDING_MARGIN = 10
# Rounding errors excuse no relative residual above this, because the operator may then be
# singular. For a Hermitian operator, only the residual's part along the solution counts.
_LARGEST_EXCUSED = 0.05


class System(NamedTuple):
    """A linear system on flat vectors, without its right-hand side.

    Attributes:
        operator: Multiplies by the matrix.
        precondition: Multiplies by an approximate inverse.
        left: The left null space, which right-hand sides and residuals are projected off.
        right: The right null space, which the solution is projected off.
        is_hermitian: Whether the matrix is Hermitian and positive semidefinite.
    """

    operator: FlatOperator
    precondition: FlatOperator
    left: Basis
    right: Basis
    is_hermitian: bool = False


# A cycle runs an iterative method once, from an initial guess of zero. Its arguments are the
# system, a residual of norm 1, the residual norm to reach, and the work that remains. It returns
# its best correction to the solution, the number of iterations, and the work done. Work is measured
# in the unit that the method's `maxiter` counts.
Cycle = Callable[[System, Array, Array, Array], tuple[Array, Array, Array]]


class Outcome(NamedTuple):
    """The result of ``run_cycles``. All fields but ``x`` are the same on all ranks.

    Attributes:
        x: The best iterate.
        size: The norm of that iterate's residual.
        scale: The norm of the right-hand side, after projection.
        converged: Whether the residual reached the tolerance.
        is_accurate: Whether ``_removes_residual`` holds for the whole way from zero to ``x``.
        iterations: The number of iterations of all cycles.
        budget: The work that was left unused.
    """

    x: Array
    size: Array
    scale: Array
    converged: Array
    is_accurate: Array
    iterations: Array
    budget: Array


class _State(NamedTuple):
    x: Array
    residual: Array
    size: Array  # This is the norm of the residual.
    iterations: Array
    budget: Array
    improves: Array


def is_clearly_below(a: Array, b: Array) -> Array:
    """Returns whether the norm ``a`` is smaller than the norm ``b`` by more than their rounding."""
    return a * (1 + _ROUNDING_MARGIN * jnp.finfo(a.dtype).eps) < b


def _removes_residual(
    system: System, step: Array, before: Array, after: Array, unit: Array, comm: AnyComm
) -> Array:
    """Returns whether a step has removed nearly all of the residual's part along that step.

    For an ill-conditioned operator, the residual of an accurate solution is rounding noise, whose
    norm may even exceed that of the right-hand side. That noise is nearly orthogonal to the step.
    A step that has run away along a null space leaves the residual's part along it unchanged. This
    tells the two apart for a Hermitian operator. ``unit`` keeps the products within range.
    """
    if not system.is_hermitian:
        return jnp.bool_(False)
    step, unit = step.conj() / unit.astype(step.dtype), unit.astype(step.dtype)
    parts = allreduce(jnp.stack([jnp.sum(step * (r / unit)) for r in (before, after)]), comm=comm)
    return abs(parts[1]) < _LARGEST_EXCUSED * abs(parts[0])


def run_cycles(
    cycle: Cycle,
    system: System,
    b: Array,
    start: Array | None,
    limits: tuple[Array, Array, Array],
    comm: AnyComm,
) -> Outcome:
    """Repeats ``cycle`` until the solve converges, runs out of work, or stops improving.

    The true residual ``b - operator(x)`` is recomputed after each cycle. The residual that a method
    updates by its recurrence can fall far below the true one, so it cannot decide convergence.
    ``limits`` holds the relative tolerance, the absolute tolerance and the work allowed.
    """
    tol, atol, budget = limits
    b = project_accurately(system.left, b, comm)
    scale = norm(b, comm=comm)
    target = jnp.maximum(tol * scale, atol).astype(scale.dtype)

    def with_residual(x: Array) -> tuple[Array, Array, Array]:
        residual = project(system.left, b - system.operator(x), comm)
        return x, residual, norm(residual, comm=comm)

    def continues(s: _State) -> Array:
        return (s.size > target) & (s.budget > 0) & s.improves

    def improve(s: _State) -> _State:
        unit = s.size.astype(b.dtype)
        step, iterations, work = cycle(system, s.residual / unit, target / s.size, s.budget)
        x, residual, size = with_residual(s.x + unit * step)
        # Discard a cycle that did not reduce the residual. A NaN is kept, so that it shows.
        improves = is_clearly_below(size, s.size) | (size <= target)
        is_kept = improves | jnp.isnan(size)
        is_kept |= _removes_residual(system, x - s.x, s.residual, residual, s.size, comm)
        # After a long first cycle, a second cycle removes the rounding errors that have added up.
        improves |= is_kept & (s.iterations == 0) & (iterations > 0)
        return _State(
            lax.select(is_kept, x, s.x),
            lax.select(is_kept, residual, s.residual),
            jnp.where(is_kept, size, s.size),
            s.iterations + iterations,
            s.budget - work,
            improves,
        )

    # Use lax.select on vectors, because jnp.where ignores its condition on a rank without entries.
    # Under vmap, that rank's vector would then lack the batch axis.
    if start is None:
        first = (0 * b, b, scale)
    else:
        start = lax.select(scale != 0, start, jnp.zeros_like(start))
        first = with_residual(project(system.right, start, comm))
    end = loops.while_loop(
        continues, improve, _State(*first, jnp.int32(0), budget, jnp.bool_(True))
    )
    x = project(system.right, end.x, comm) * jnp.where(jnp.isnan(end.size), jnp.nan, 1)
    converged = (end.size <= target) & jnp.isfinite(end.size)
    is_accurate = _removes_residual(system, end.x, b, end.residual, scale, comm)
    return Outcome(x, end.size, scale, converged, is_accurate, end.iterations, end.budget)


def rounding_level(operator: FlatOperator, x: Array, comm: AnyComm) -> Array:
    """Returns the norm up to which an error in ``operator(x)`` may be due to rounding.

    A factor that is not a power of two changes nothing in a linear function but its rounding. So
    the error can be measured without knowing the operator's norm or its internal precision.
    """
    # The barrier keeps XLA from moving the factor out of the operator.
    difference = operator(lax.optimization_barrier(0.7 * x)) - 0.7 * operator(x)
    return _ROUNDING_MARGIN * norm(difference, comm=comm)


def is_limited_by_rounding(
    system: System, outcome: Outcome, is_needed: Array, comm: AnyComm
) -> Array:
    """Returns whether the residual is as small as the arithmetic allows.

    The operator is applied only if ``is_needed``. Otherwise the result may be False regardless.
    """
    size, scale = outcome.size, outcome.scale
    is_tiny = size <= float(jnp.finfo(size.dtype).eps) ** (2 / 3) * scale
    is_small = outcome.is_accurate if system.is_hermitian else size <= _LARGEST_EXCUSED * scale
    is_in_doubt = is_needed & ~is_tiny & is_small
    # This loop runs once or not at all. Under vmap, a `cond` could not communicate.
    _, level = loops.while_loop(
        lambda state: state[0],
        lambda _: (jnp.bool_(False), rounding_level(system.operator, outcome.x, comm)),
        (is_in_doubt, jnp.zeros_like(size)),
    )
    return (is_tiny | (size <= level)) & jnp.isfinite(size)
