"""The code that the solvers share: arguments, flat vectors, ``SolveInfo`` and derivatives."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays.leaves import PyTree, as_arrays, widened
from .._jax.linear_solve import without_casts
from .._primitive.modes import strict_modes_off
from .._spmd.axes import (
    AnyComm,
    AxisComm,
    as_invariant,
    as_varying,
    checks_varying_axes,
    choose,
    varying_axes,
    varying_like,
)
from .._spmd.global_arrays import call_with_operators, global_mesh, local_unless_global
from .._summaries.merging import merge
from .._summaries.records import Total
from .._summaries.samples import as_real
from ..comm import CommLike
from .nullspaces import Basis, orthonormalise, project
from .restarts import (
    Cycle,
    FlatOperator,
    System,
    is_limited_by_rounding,
    rounding_level,
    run_cycles,
)
from .vectors import check_same_shapes, leaves_of, norm

Operator = Callable[[PyTree], PyTree]
Nullspace = str | Sequence[PyTree] | None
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
        residual: The norm of ``b - operator(x)``, recomputed from the solution. With
            ``nullspace``, the part of ``b`` that no ``x`` can produce is left out. For ``lstsq``,
            it is the norm of the residual of the normal equations.
    """

    converged: Array
    iterations: Array
    residual: Array


def _linear_solve(operator: FlatOperator, b: Array, *solvers: Any, **options: Any) -> Any:
    """Calls ``lax.custom_linear_solve``, in a way that also works inside ``shard_map``."""

    def call(b: Array) -> Any:
        return lax.custom_linear_solve(operator, b, *solvers, **options)

    return without_casts(call, b) if checks_varying_axes() else call(b)


def solve_hermitian(operator: FlatOperator, b: Array, inverse: FlatOperator) -> Array:
    """Returns ``inverse(b)``, differentiated implicitly as the solution of ``operator(x) = b``."""
    return _linear_solve(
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


def _null_vectors(nullspace: Nullspace, b: PyTree, layout: Layout, rhs: Array) -> Array | None:
    """Returns the vectors that ``nullspace`` describes as the rows of a matrix, or None."""
    if nullspace is None:
        return None
    if isinstance(nullspace, str):
        if nullspace != "constant":
            raise ValueError(
                f'mpijax: nullspace={nullspace!r} must be "constant", or a list of vectors like b'
            )
        return varying_like(jnp.ones((1, len(rhs)), rhs.dtype), rhs)
    is_stacked = hasattr(b, "shape") and getattr(nullspace, "ndim", None) == len(b.shape) + 1
    if not isinstance(nullspace, Sequence) and not is_stacked:
        raise TypeError(
            'mpijax: nullspace must be "constant", or a list of vectors like b; for one vector, '
            "pass [vector]"
        )
    rows = [layout.flatten(v, f"nullspace[{i}]")[None] for i, v in enumerate(nullspace)]
    return varying_like(lax.concatenate(rows, 0), rhs) if rows else None


class _Limits(NamedTuple):
    """When a solve stops. ``budget`` applies to the value, and ``cold_budget`` to a derivative."""

    tol: Array
    atol: Array
    budget: Array
    cold_budget: Array
    # This says whether the user asked for a fixed amount of work rather than for a tolerance.
    is_truncated: Array


def _limits(
    tol: Any, atol: Any, maxiter: Any, is_cold: bool, entries: int, comm: AnyComm
) -> _Limits:
    """Returns the limits, and raises on all ranks if the arguments differ between them."""
    given = [as_real(tol, "tol"), as_real(atol, "atol")]
    given.append(as_real(-jnp.inf if maxiter is None else maxiter, "maxiter"))
    values = lax.stop_gradient(jnp.array(given, float))
    unknowns = merge(
        "solve", comm, Total(jnp.array(entries, float)), agreed=("tol, atol or maxiter", values)
    )
    budget = 10 * unknowns if maxiter is None else jnp.maximum(values[2], 0)
    is_truncated = (values[0] == 0) & (values[1] == 0) & (is_cold and maxiter is not None)
    # `maxiter` may suit only this right-hand side and this initial guess, so a derivative also gets
    # the default amount of work.
    cold_budget = jnp.where(is_truncated, budget, budget + 10 * unknowns)
    # This is the largest float32 that fits in an int32.
    largest = float(2**31 - 128)
    budget, cold_budget = (jnp.minimum(n, largest).astype(jnp.int32) for n in (budget, cold_budget))
    return _Limits(values[0], values[1], budget, cold_budget, is_truncated)


def _without_flag(extended: Array) -> Array:
    """Drops the last entry, which is the flag that ``_Solver.solve`` appends to each vector."""
    return lax.slice_in_dim(extended, 0, len(extended) - 1)


def _with_flag(body: Array, extended: Array) -> Array:
    """Appends the flag of ``extended``, which is its last entry, to ``body``."""
    return lax.concatenate([body, extended[-1:]], 0)


def _transposed(function: FlatOperator) -> FlatOperator:
    return lambda v: jax.linear_transpose(function, v)(v)[0]


def _conjugated(function: FlatOperator) -> FlatOperator:
    return lambda v: function(v.conj()).conj()


@dataclasses.dataclass(frozen=True)
class _Solver:
    """An iterative method with its limits, which solves systems on flat vectors differentiably."""

    cycle: Cycle
    limits: _Limits
    must_converge: bool
    comm: AnyComm

    def _run(
        self, system: System, b: Array, start: Array | None, is_value: Array, is_valid: Any
    ) -> tuple[Array, SolveInfo]:
        """Solves for the value or for a derivative. A derivative whose solve fails is NaN.

        A derivative has no ``SolveInfo`` in which the user could see a failure.
        """
        limits = self.limits
        outcome = run_cycles(
            self.cycle,
            system,
            b,
            None if start is None else lax.select(is_value, start, jnp.zeros_like(start)),
            (
                limits.tol,
                jnp.where(is_value, limits.atol, 0),
                jnp.where(is_value, limits.budget, limits.cold_budget),
            ),
            self.comm,
        )
        is_done = outcome.converged | (limits.is_truncated & (outcome.budget <= 0))
        is_done |= is_limited_by_rounding(system, outcome, ~is_value & ~is_done, self.comm)
        converged = jnp.where(is_value, outcome.converged, is_done) & is_valid
        x = outcome.x * jnp.where(converged | (is_value & (not self.must_converge)), 1, jnp.nan)
        return x, SolveInfo(converged, outcome.iterations, outcome.size)

    def solve(
        self,
        system: System,
        transposed_precondition: FlatOperator,
        b: Array,
        start: Array | None = None,
        *,
        is_symmetric: bool = False,
        is_value: bool = True,
        is_valid: Any = True,
    ) -> tuple[Array, SolveInfo]:
        """Solves the system, and defines the implicit derivatives.

        The derivatives treat the system's null spaces as constants. Without ``is_value``, the solve
        has the limits of a derivative. If ``is_valid`` is False, all solves count as failed.
        """
        left, right = lax.stop_gradient((system.left, system.right))
        conjugates = jax.tree.map(jnp.conj, (right, left))

        # JAX calls this same function to solve for derivatives, where x0, atol and maxiter must not
        # apply. To tell the two cases apart, the system has one extra unknown, the flag. Its
        # right-hand side is a constant, so the flag is 0 for any derivative.
        def run(precondition: FlatOperator, bases: Any, extended: Any, flagged: Array) -> Any:
            def operator(v: Array) -> Array:
                return _without_flag(extended(_with_flag(v, flagged)))

            flat = System(operator, precondition, bases[0], bases[1], system.is_hermitian)
            is_value = as_invariant(flagged[-1] != 0, self.comm)
            x, info = self._run(flat, _without_flag(flagged), start, is_value, is_valid)
            # With check_vma, JAX requires the same varying axes of all results of a solve.
            axes = varying_axes(flagged)
            return _with_flag(x, flagged), jax.tree.map(lambda y: as_varying(y, axes), info)

        x, info = _linear_solve(
            lambda v: _with_flag(system.operator(_without_flag(v)), v),
            _with_flag(b, jnp.full(1, is_value, b.dtype)),
            functools.partial(run, system.precondition, (left, right)),
            functools.partial(run, transposed_precondition, conjugates),
            symmetric=is_symmetric,
            has_aux=True,
        )
        return _without_flag(x), jax.tree.map(lambda y: as_invariant(y, self.comm), info)

    def left_nullspace(
        self, operator: FlatOperator, precondition: FlatOperator, right: Array
    ) -> tuple[Array, Array]:
        """Returns a basis of the null space of the operator's adjoint, and whether it was found.

        For each right null vector n, it solves Aᴴz = Aᴴn for a z that is orthogonal to all right
        null vectors. Then n - z is a left null vector. If a solve fails, n takes its place.
        """
        comm, right = self.comm, lax.stop_gradient(right)
        adjoint = _conjugated(_transposed(operator))

        def within_complement(function: FlatOperator) -> FlatOperator:
            return lambda v: project(right, function(v), comm)

        system = System(
            adjoint, within_complement(_conjugated(_transposed(precondition))), right, right
        )

        def find(n: Array) -> tuple[Array, Array]:
            image = adjoint(n)
            # Often n is a left null vector too. Do not spend iterations on the rounding errors in
            # its image, but keep the image's derivative.
            fixed = lax.stop_gradient(image)
            level = rounding_level(lambda v: lax.stop_gradient(adjoint(v)), n, comm)
            image -= fixed * (norm(fixed, comm=comm) <= level)
            transposed = _conjugated(within_complement(precondition))
            z, info = self.solve(system, transposed, image, is_value=False)
            return lax.select(info.converged, n - z, n), info.converged

        vectors, found = lax.map(find, right)
        return orthonormalise(vectors, comm), found.all()


def _with_type_of_products(b: Array, operator: FlatOperator, comm: AnyComm) -> Array:
    """Lets ``b`` vary along the mesh axes along which the solution does, as ``check_vma`` needs."""
    if not isinstance(comm, AxisComm) or not checks_varying_axes():
        return b
    b = as_varying(b, comm)
    return as_varying(b, varying_axes(jax.eval_shape(operator, b)))


@local_unless_global
@strict_modes_off()
def solve(
    cycle: Callable[..., Any],
    operator: Operator,
    b: PyTree,
    x0: PyTree = None,
    *,
    tol: Any,
    atol: Any = 0.0,
    maxiter: Any,
    M: Operator | None = None,
    nullspace: Nullspace = None,
    comm: CommLike,
    is_hermitian: bool = False,
    must_converge: bool = False,
) -> tuple[PyTree, SolveInfo]:
    """Solves ``operator(x) = b`` by repeating ``cycle``, which first takes ``comm`` and a layout.

    With ``must_converge``, an unconverged solution is NaN. The other arguments and the result are
    those of ``cg`` and ``gmres``.
    """
    arrays = {"b": b, "x0": x0, "tol": tol, "atol": atol, "maxiter": maxiter}
    static: dict[str, Any] = {"is_hermitian": is_hermitian, "must_converge": must_converge}
    (static if isinstance(nullspace, str) else arrays)["nullspace"] = nullspace
    if mesh := global_mesh(comm, arrays):
        on_whole_vectors = functools.partial(solve, cycle, **static)
        operators = {"operator": operator, "M": M}
        return call_with_operators(on_whole_vectors, ("b", None), mesh, operators, **arrays)
    b, comm = as_arrays(b, "b"), choose(comm)
    layout = Layout(b, jnp.result_type(*map(widened, leaves_of(b, "b"))))
    rhs = _with_type_of_products(layout.flatten(b, "b"), layout.flat(operator, "operator"), comm)
    start = None if x0 is None else varying_like(lax.stop_gradient(layout.flatten(x0, "x0")), rhs)
    multiply = layout.flat(operator, "operator")
    precondition = (lambda v: v) if M is None else layout.flat(M, "M")
    vectors = _null_vectors(nullspace, b, layout, rhs)
    limits = _limits(tol, atol, maxiter, x0 is None, len(rhs), comm)
    solver = _Solver(functools.partial(cycle, comm, layout), limits, must_converge, comm)

    right: Basis = None if vectors is None else orthonormalise(vectors, comm)
    left, is_valid = right, jnp.bool_(True)
    if right is not None and not is_hermitian:
        left, is_valid = solver.left_nullspace(multiply, precondition, right)
    # The solver projects too, but with constant bases. The two projections here add the derivatives
    # of the null spaces, which may change with the operator.
    x, info = solver.solve(
        System(multiply, precondition, left, right, is_hermitian),
        _conjugated(precondition) if is_hermitian else _transposed(precondition),
        project(left, rhs, comm),
        start,
        is_symmetric=is_hermitian and not jnp.iscomplexobj(rhs),
        is_valid=is_valid,
    )
    return layout.unflatten(project(right, x, comm)), info
