"""What the iterative solvers share: flat vectors, restarts, the report and the derivatives."""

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
from .vectors import check_alike, leaves_of, norm

Operator = Callable[[PyTree], PyTree]
FlatOperator = Callable[[Array], Array]
Pieces = list[Array]

_MOST_PIECES = 8  # each has loops of its own to compile


class SolveInfo(NamedTuple):
    """How a solve went, the same on all ranks. ``residual`` is the norm of ``b - operator(x)``."""

    converged: Array
    iterations: Array
    residual: Array


def solve_hermitian(operator: FlatOperator, b: Array, inverse: FlatOperator) -> Array:
    """``inverse(b)``, with the derivatives that ``operator`` implies."""
    return lax.custom_linear_solve(
        operator, b, lambda _, b: inverse(b), lambda _, b: inverse(b.conj()).conj()
    )


class Layout:
    """Turns pytrees like ``b`` into one flat array, and back."""

    def __init__(self, b: PyTree, dtype: Any) -> None:
        self._b, self._dtype = b, dtype

    def flatten(self, x: PyTree, argument: str) -> Array:
        check_alike(x, argument, self._b, "b")
        leaves = leaves_of(x, argument)
        if any(map(jnp.iscomplexobj, leaves)) and not jnp.issubdtype(
            self._dtype, jnp.complexfloating
        ):
            raise TypeError(f"mpijax: {argument} is complex, so b must be too; convert it")
        return self.join([leaf.astype(self._dtype) for leaf in leaves])

    def _leaves(self, flat: Array) -> list[Array]:
        leaves = jax.tree.leaves(self._b)
        parts = zip(lax.split(flat, [leaf.size for leaf in leaves]), leaves, strict=True)
        return [part.reshape(leaf.shape) for part, leaf in parts]

    def unflatten(self, flat: Array) -> PyTree:
        return jax.tree.unflatten(jax.tree.structure(self._b), self._leaves(flat))

    def split(self, flat: Array) -> Pieces:
        """The pieces for a loop to carry. XLA does not vectorise a stencil whose result is flat."""
        return self._leaves(flat) if len(jax.tree.leaves(self._b)) <= _MOST_PIECES else [flat]

    @staticmethod
    def join(pieces: Pieces) -> Array:
        return lax.concatenate([piece.ravel() for piece in pieces], 0)

    def flat(self, operator: Operator, argument: str) -> FlatOperator:
        if not callable(operator):
            raise TypeError(
                f"mpijax: {argument} must be a function of a vector, such as lambda v: matrix @ v"
            )
        return lambda v: self.flatten(operator(self.unflatten(v)), f"{argument}'s result")


# (layout, operator, preconditioner, a residual of norm 1, the norm to reach, the most work to do)
# -> (correction, iterations, work done)
Cycle = Callable[
    [Layout, FlatOperator, FlatOperator, Array, Array, Array], tuple[Array, Array, Array]
]


class _State(NamedTuple):
    x: Array
    residual: Array
    size: Array  # of the residual
    iterations: Array
    budget: Array
    improves: Array


def _restart(
    cycle: Callable[..., Any],
    operator: FlatOperator,
    b: Array,
    start: Array | None,
    limits: tuple[Array, ...],
    comm: Comm,
) -> tuple[Array, SolveInfo]:
    """Goes by the true residual, which the one that a method updates can fall far below."""
    tol, atol, budget = limits
    scale = norm(b, comm=comm)
    goal = jnp.maximum(tol * scale, atol).astype(scale.dtype)

    def with_residual(x: Array) -> tuple[Array, Array, Array]:
        residual = b - operator(x)
        return x, residual, norm(residual, comm=comm)

    def goes_on(s: _State) -> Array:
        return (s.size > goal) & (s.budget > 0) & s.improves

    def improve(s: _State) -> _State:
        unit = s.size.astype(b.dtype)
        step, iterations, work = cycle(s.residual / unit, goal / s.size, s.budget)
        x, residual, size = with_residual(s.x + unit * step)
        return _State(x, residual, size, s.iterations + iterations, s.budget - work, size < s.size)

    first = (0 * b, b, scale) if start is None else with_residual(jnp.where(scale != 0, start, 0))
    end = lax.while_loop(goes_on, improve, _State(*first, jnp.int32(0), budget, jnp.bool_(True)))
    return end.x, SolveInfo((end.size <= goal) & jnp.isfinite(end.size), end.iterations, end.size)


def _budget(maxiter: Any, entries: int, comm: Comm) -> Array:
    most = float(2**31 - 128)
    given = (
        10 * allreduce(float(entries), comm=comm)
        if maxiter is None
        else as_real(maxiter, "maxiter")
    )
    return jnp.minimum(given, most).astype(jnp.int32)


def _check_agreement(limits: tuple[Array, ...], comm: Comm) -> None:
    values = jnp.stack([limit.astype(float) for limit in limits])
    merge("solve", comm, [], agreed=("tol, atol or maxiter", values))


def _body(extended: Array) -> Array:
    return lax.slice_in_dim(extended, 0, len(extended) - 1)


def _joined(body: Array, extended: Array) -> Array:
    """``body`` and the last entry of ``extended``."""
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
    leaves = [*map(widened, leaves_of(b, "b"))]
    layout = Layout(as_arrays(b, "b"), jnp.result_type(*leaves))
    rhs = layout.flatten(b, "b")
    start = None if x0 is None else lax.stop_gradient(layout.flatten(x0, "x0"))
    multiply = layout.flat(operator, "operator")
    precondition = (lambda v: v) if M is None else layout.flat(M, "M")
    tol, atol, budget = lax.stop_gradient(
        (as_real(tol, "tol"), as_real(atol, "atol"), _budget(maxiter, len(rhs), comm))
    )
    _check_agreement((tol, atol, budget), comm)

    # JAX solves for derivatives with the same function, where x0 and atol have no meaning. So the
    # system gets one more unknown, which is 1 for the value and 0 for any derivative.
    def run(precondition: FlatOperator, extended: Any, right: Array) -> Any:
        vector, is_value = _body(right), right[-1].real

        def operator(v: Array) -> Array:
            return _body(extended(_joined(v, right)))

        x, info = _restart(
            functools.partial(cycle, layout, operator, precondition),
            operator,
            vector,
            None if start is None else jnp.where(is_value != 0, start, 0),
            (tol, atol * is_value, budget),
            comm,
        )
        return _joined(x, right), info

    def transposed(v: Array) -> Array:
        if is_hermitian:
            return precondition(v.conj()).conj()
        return jax.linear_transpose(precondition, v)(v)[0]

    x, info = lax.custom_linear_solve(
        lambda v: _joined(multiply(_body(v)), v),
        _joined(rhs, jnp.ones(1, rhs.dtype)),
        functools.partial(run, precondition),
        functools.partial(run, transposed),
        symmetric=is_hermitian and not jnp.iscomplexobj(rhs),
        has_aux=True,
    )
    return layout.unflatten(_body(x)), info
