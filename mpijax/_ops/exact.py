"""The correctly rounded sum of all ranks' rows, which does not depend on how they are split."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from .._primitive.operation import Arrays, Forward, Operation
from .._primitive.plan import Options, Plan, in_words
from .reduce import allreduce, summing


@dataclasses.dataclass(frozen=True)
class Exact(Options):
    averages: bool = False  # whether each leaf is followed by a constant one, whose sum divides it

    def shared(self) -> list[str]:
        return in_words(averages=self.averages)

    def attributes(self, plan: Plan) -> dict[str, Any]:
        return {"averages": self.averages}


def _linearise(
    _: Operation, plan: Plan[Exact], leaves: Arrays, results: Arrays, tangents: Arrays
) -> Arrays:
    if not plan.options.averages:
        return exact_sum.bind_tangents(plan, tangents, results[:1])
    plan = plan.select(range(0, len(leaves), 2)).but(averages=False)
    sums = zip(
        exact_sum.bind_tangents(plan, tangents[::2], results[:1]), results[1::2], strict=True
    )
    return [dot for total, count in sums for dot in (total / count, jnp.zeros_like(count))]


def _transpose(plan: Plan[Exact], cotangents: Arrays, forward: Forward) -> Arrays:
    if plan.options.averages:
        raise TypeError("mpijax: an exact mean cannot be transposed; divide an exact sum instead")
    totals = zip(allreduce.bind(summing(plan), cotangents), forward.avals, strict=True)
    return [jnp.broadcast_to(total, aval.shape) for total, aval in totals]


exact_sum: Operation = Operation(
    "exact_sum",
    shape=lambda plan, shape: (1, *shape[1:]),
    transpose=_transpose,
    linearise=_linearise,
    by_rows=True,
    batch_together=True,
)
