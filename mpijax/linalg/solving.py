"""The code that the solvers share: flat vectors, restarts, ``SolveInfo`` and derivatives."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays.leaves import PyTree, as_arrays, widened
from .._primitive.modes import strict_modes_off
from .._summaries.merging import merge
from .._summaries.samples import as_real
from ..collectives import allreduce
from ..comm import Comm
from .vectors import check_same_shapes, leaves_of, norm

Operator = Callable[[PyTree], PyTree]
FlatOperator = Callable[[Array], Array]
Pieces = list[Array]

# A solver's loop carries up to this many leaves as separate arrays, and more leaves as one flat
# array. Each separate array adds loops for XLA to compile.
_MAX_PIECES = 8


class SolveInfo(NamedTuple):
    """The outcome of a solve, which is the same on all ranks.

    Attributes:
        converged: Whether the residual reached the tolerance. For the direct methods of ``lstsq``,
            whether the solution is finite.
        iterations: The number of iterations, which is 0 for a direct method.
        residual: The norm of ``b - operator(x)``, recomputed from the solution. For ``lstsq``, the
            norm of the residual of the normal equations.
    """

    converged: Array
    iterations: Array
    residual: Array


def solve_hermitian(operator: FlatOperator, b: Array, inverse: FlatOperator) -> Array:
    """Returns ``inverse(b)``, differentiated implicitly as the solution of ``operator(x) = b``."""
    return lax.custom_linear_solve(
        operator, b, lambda _, b: inverse(b), lambda _, b: inverse(b.conj()).conj()
    )


class Layout:
    """Converts between pytrees with the structure and shapes of ``like``, and flat arrays.

    The leaves of ``like`` are arrays or ``jax.ShapeDtypeStruct`` objects.
    """

    def __init__(self, like: PyTree, dtype: Any) -> None:
        self._like, self._dtype = like, dtype

    def flatten(self, x: PyTree, argument: str) -> Array:
        """Checks ``x`` against the layout and flattens it. ``argument`` names ``x`` in errors."""
        check_same_shapes(x, argument, self._like, "b")
        leaves = leaves_of(x, argument)
        if any(map(jnp.iscomplexobj, leaves)) and not jnp.issubdtype(
            self._dtype, jnp.complexfloating
        ):
            raise TypeError(f"mpijax: {argument} is complex, but b is real; make b complex too")
        return self.join([leaf.astype(self._dtype) for leaf in leaves])

    def _leaves(self, flat: Array) -> list[Array]:
        leaves = jax.tree.leaves(self._like)
        parts = zip(lax.split(flat, [leaf.size for leaf in leaves]), leaves, strict=True)
        return [part.reshape(leaf.shape) for part, leaf in parts]

    def unflatten(self, flat: Array) -> PyTree:
        return jax.tree.unflatten(jax.tree.structure(self._like), self._leaves(flat))

    def split(self, flat: Array) -> Pieces:
        """Splits a flat array into the arrays that a solver's loop should carry.

        The leaves keep their own shapes, because XLA does not vectorise a stencil whose result is
        flat.
        """
        return self._leaves(flat) if len(jax.tree.leaves(self._like)) <= _MAX_PIECES else [flat]

    @staticmethod
    def join(pieces: Pieces) -> Array:
        return lax.concatenate([piece.ravel() for piece in pieces], 0)

    def flat(self, operator: Operator, argument: str) -> FlatOperator:
        """Wraps an operator on pytrees as an operator on flat arrays."""
        if not callable(operator):
            raise TypeError(
                f"mpijax: {argument} must be a function of a vector, such as lambda v: matrix @ v"
            )
        return lambda v: self.flatten(operator(self.unflatten(v)), f"{argument}'s result")


# A cycle runs an iterative method once, from an initial guess of zero. Its arguments are the
# layout, the operator, the preconditioner, a residual of norm 1, the residual norm to reach, and
# the work that remains. It returns the correction to the solution, the number of iterations, and
# the work done. Work is measured in the unit that the method's `maxiter` counts.
Cycle = Callable[
    [Layout, FlatOperator, FlatOperator, Array, Array, Array], tuple[Array, Array, Array]
]


class _State(NamedTuple):
    x: Array
    residual: Array
    size: Array  # This is the norm of the residual.
    iterations: Array
    budget: Array
    improves: Array


def _run_cycles(
    cycle: Callable[..., Any],
    operator: FlatOperator,
    b: Array,
    start: Array | None,
    limits: tuple[Array, ...],
    comm: Comm,
) -> tuple[Array, SolveInfo]:
    """Repeats ``cycle`` until the solve converges, runs out of work, or stops improving.

    The true residual ``b - operator(x)`` is recomputed after each cycle. The residual that a method
    updates by its recurrence can fall far below the true one, so it cannot decide convergence.
    """
    tol, atol, budget = limits
    scale = norm(b, comm=comm)
    target = jnp.maximum(tol * scale, atol).astype(scale.dtype)

    def with_residual(x: Array) -> tuple[Array, Array, Array]:
        residual = b - operator(x)
        return x, residual, norm(residual, comm=comm)

    def continues(s: _State) -> Array:
        return (s.size > target) & (s.budget > 0) & s.improves

    def improve(s: _State) -> _State:
        unit = s.size.astype(b.dtype)
        step, iterations, work = cycle(s.residual / unit, target / s.size, s.budget)
        x, residual, size = with_residual(s.x + unit * step)
        return _State(x, residual, size, s.iterations + iterations, s.budget - work, size < s.size)

    first = (0 * b, b, scale) if start is None else with_residual(jnp.where(scale != 0, start, 0))
    end = lax.while_loop(continues, improve, _State(*first, jnp.int32(0), budget, jnp.bool_(True)))
    return end.x, SolveInfo((end.size <= target) & jnp.isfinite(end.size), end.iterations, end.size)


def _work_limit(maxiter: Any, entries: int, comm: Comm) -> Array:
    """Returns ``maxiter`` as an int32. The default is ten times the unknowns on all ranks."""
    # This is the largest float32 that fits in an int32.
    largest = float(2**31 - 128)
    given = (
        10 * allreduce(float(entries), comm=comm)
        if maxiter is None
        else as_real(maxiter, "maxiter")
    )
    return jnp.minimum(given, largest).astype(jnp.int32)


def _check_agreement(limits: tuple[Array, ...], comm: Comm) -> None:
    """Raises on all ranks if ``tol``, ``atol`` or ``maxiter`` differs between them."""
    values = jnp.stack([limit.astype(float) for limit in limits])
    merge("solve", comm, [], agreed=("tol, atol or maxiter", values))


def _without_flag(extended: Array) -> Array:
    """Drops the last entry, which is the flag that ``solve`` appends to each vector."""
    return lax.slice_in_dim(extended, 0, len(extended) - 1)


def _with_flag(body: Array, extended: Array) -> Array:
    """Appends the flag of ``extended``, which is its last entry, to ``body``."""
    return lax.concatenate([body, extended[-1:]], 0)


@strict_modes_off()
def solve(
    cycle: Cycle,
    operator: Operator,
    b: PyTree,
    x0: PyTree,
    tol: Any,
    atol: Any,
    maxiter: Any,
    M: Operator | None,
    comm: Comm,
    is_hermitian: bool = False,
) -> tuple[PyTree, SolveInfo]:
    """Solves ``operator(x) = b`` by repeating ``cycle``, and defines the implicit derivatives.

    The other arguments and the result are those of ``cg`` and ``gmres``.
    """
    leaves = [*map(widened, leaves_of(b, "b"))]
    layout = Layout(as_arrays(b, "b"), jnp.result_type(*leaves))
    rhs = layout.flatten(b, "b")
    start = None if x0 is None else lax.stop_gradient(layout.flatten(x0, "x0"))
    multiply = layout.flat(operator, "operator")
    precondition = (lambda v: v) if M is None else layout.flat(M, "M")
    tol, atol, budget = lax.stop_gradient(
        (as_real(tol, "tol"), as_real(atol, "atol"), _work_limit(maxiter, len(rhs), comm))
    )
    _check_agreement((tol, atol, budget), comm)

    # JAX calls this same function to solve for derivatives, where x0 and atol must not apply. To
    # tell the two cases apart, the system has one extra unknown, the flag. Its right-hand side is
    # the constant 1, so the flag is 1 in the solve for the value, and 0 for any derivative.
    def run(precondition: FlatOperator, extended: Any, right: Array) -> Any:
        vector, is_value = _without_flag(right), right[-1].real

        def operator(v: Array) -> Array:
            return _without_flag(extended(_with_flag(v, right)))

        x, info = _run_cycles(
            functools.partial(cycle, layout, operator, precondition),
            operator,
            vector,
            None if start is None else jnp.where(is_value != 0, start, 0),
            (tol, atol * is_value, budget),
            comm,
        )
        return _with_flag(x, right), info

    def transposed(v: Array) -> Array:
        if is_hermitian:
            return precondition(v.conj()).conj()
        return jax.linear_transpose(precondition, v)(v)[0]

    x, info = lax.custom_linear_solve(
        lambda v: _with_flag(multiply(_without_flag(v)), v),
        _with_flag(rhs, jnp.ones(1, rhs.dtype)),
        functools.partial(run, precondition),
        functools.partial(run, transposed),
        symmetric=is_hermitian and not jnp.iscomplexobj(rhs),
        has_aux=True,
    )
    return layout.unflatten(_without_flag(x)), info
