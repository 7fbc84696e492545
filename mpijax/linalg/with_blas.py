"""Solves a least-squares problem in one call of a C++ handler, which uses BLAS and LAPACK.

A traced program knows only its own rank's number of rows, so it cannot hold the dual form's matrix.
The handler learns all the numbers when it runs, and allocates what it needs (csrc/linalg).
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad

from .._jax.features import Feature, require
from .._platform import blas
from .._primitive.operation import Arrays, Operation, plan_for
from .._primitive.plan import Options, Plan
from ..comm import Comm
from .problems import Method, Problem, Solution
from .with_xla import solve_with_xla

_FORMS = ("auto", "normal", "dual")  # The order is that of `Form` in csrc/linalg/least_squares.h.


@dataclasses.dataclass(frozen=True)
class _Settings(Options):
    """The options of the call, whose operands are the leaves of a ``Problem``.

    Attributes:
        method: The method, which is not "cg".
        structure: The pytree structure of the problem.
        splits_complex: The problem's property of that name.
        x: The abstract value of the solutions.
        num_sent: The number of operands, none of which has a result of its own.
    """

    method: Method
    structure: Any
    splits_complex: bool
    x: jax.core.ShapedArray
    num_sent: int = 0

    def problem(self, operands: Sequence[Any]) -> Problem:
        return jax.tree.unflatten(self.structure, operands)

    def shared(self) -> list[str]:
        problem = self.problem([True] * self.num_sent)
        given = {
            "weights": problem.weights,
            "a prior": problem.prior,
            "details": self.method.has_details,
        }
        return [
            f"method={self.method.name}, x={self.x.str_short()}",
            *(f"with {name}" for name, is_given in given.items() if is_given),
        ]

    def attributes(self, plan: Plan) -> dict[str, Any]:
        problem = self.problem([True] * self.num_sent)
        return {
            "form": _FORMS.index(self.method.name),
            "splits_complex": self.splits_complex,
            "has_weights": problem.weights,
            "has_prior": problem.prior,
        }


def _results(plan: Plan[_Settings]) -> list[Any]:
    """Returns the abstract values of x, the force and the residual."""
    x = plan.options.x
    detail = x if plan.options.method.has_details else x.update(shape=(x.shape[0], 0))
    return [x, detail, detail]


def _with_xla(plan: Plan[_Settings], operands: Sequence[Any], changed: dict[int, Array]) -> Arrays:
    """Returns the call's results by XLA's operations, with some of the operands replaced."""
    problem = plan.options.problem([changed.get(i, x) for i, x in enumerate(operands)])
    return list(solve_with_xla(problem, plan.options.method, plan.comm)[:3])


class _Solve(Operation):
    """The handler computes only values. Derivatives are those of the same solve in with_xla.py."""

    def _jvp(self, primals: Arrays, tangents: Sequence[Any], *, plan: Plan, anchored: bool) -> Any:
        dots = {i: dot for i, dot in enumerate(tangents) if not isinstance(dot, ad.Zero)}
        varying = {i: primals[i] for i in dots}
        return jax.jvp(lambda changed: _with_xla(plan, primals, changed), [varying], [dots])

    def _transpose(
        self, cotangents: Sequence[Any], *operands: Any, plan: Plan, anchored: bool
    ) -> list[Any]:
        linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
        transposed = jax.linear_transpose(lambda x: _with_xla(plan, operands, x), linear)
        (found,) = transposed([ad.instantiate_zeros(ct) for ct in cotangents])
        return [found.get(i) for i in range(len(operands))]

    def _batch(
        self, batch: Any, operands: Arrays, axes: Sequence[Any], *, plan: Plan, anchored: bool
    ) -> Any:
        """Solves a batch of right-hand sides in one call, and any other batch in a loop."""
        require(Feature.VMAP)
        batched = {i: jnp.moveaxis(operands[i], a, 0) for i, a in enumerate(axes) if a is not None}
        if not batched:
            return self.bind(plan, operands), [None] * 3
        b_index = len(plan.options.problem(operands).blocks)
        if set(batched) != {b_index} or plan.options.problem(operands).prior is not None:

            def solve_one(changed: dict[int, Array]) -> Arrays:
                return self.bind(plan, [changed.get(i, x) for i, x in enumerate(operands)])

            return lax.map(solve_one, batched), [0] * 3
        x, (size, vectors, rows) = plan.options.x, batched[b_index].shape
        together = [*operands]
        together[b_index] = batched[b_index].reshape(size * vectors, rows)
        results = self.bind(plan.but(x=x.update(shape=(size * vectors, x.shape[1]))), together)
        return [y.reshape(size, vectors, y.shape[1]) for y in results], [0] * 3


_solve = _Solve("lstsq", shape=lambda plan, shape: shape, reports=_results)


def solve_with_blas(name: str, problem: Problem, method: Method, comm: Comm) -> Solution:
    """Solves the problem collectively, by a direct method. ``name`` is the public function."""
    blas.load()
    operands, structure = jax.tree.flatten(problem)
    x = jax.core.ShapedArray((len(problem.b), problem.columns), problem.b.dtype)
    # The direct methods ignore the limits of "cg", which may be traced.
    method = Method(method.name, method.has_details)
    settings = _Settings(method, structure, problem.splits_complex, x, len(operands))
    return Solution.of_direct_method(*_solve.bind(plan_for(name, comm, settings), operands))
