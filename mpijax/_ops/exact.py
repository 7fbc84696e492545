"""The primitive for the correctly rounded sum of the rows of all ranks.

The sum is rounded only once, so the result does not depend on how the rows are split over the
ranks.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp

from .._primitive.operation import Arrays, Forward, Operation
from .._primitive.plan import Options, Plan, in_words
from . import exact_on_mesh
from .reduce import allreduce, summing


@dataclasses.dataclass(frozen=True)
class Exact(Options):
    # If True, the call computes means. The leaves then come in pairs: the values, and a constant
    # leaf whose sum divides the sum of the values.
    averages: bool = False

    def shared(self) -> list[str]:
        return in_words(averages=self.averages)

    def attributes(self, plan: Plan) -> dict[str, Any]:
        return {"averages": self.averages}


def _linearise(
    _: Operation, plan: Plan[Exact], leaves: Arrays, results: Arrays, tangents: Arrays
) -> Arrays:
    """Returns the tangents of the results, which are exact sums too. Divisors are constant."""
    if not plan.options.averages:
        return exact_sum.bind_tangents(plan, tangents, results[:1])
    plan = plan.select(range(0, len(leaves), 2)).but(averages=False)
    sums = zip(
        exact_sum.bind_tangents(plan, tangents[::2], results[:1]), results[1::2], strict=True
    )
    return [dot for total, count in sums for dot in (total / count, jnp.zeros_like(count))]


def _transpose(plan: Plan[Exact], cotangents: Arrays, forward: Forward) -> Arrays:
    """Sums the cotangents over the ranks, and broadcasts the sum to each of this rank's rows."""
    if plan.options.averages:
        raise TypeError("mpijax: an exact mean cannot be transposed; divide an exact sum instead")
    totals = zip(allreduce.bind(summing(plan), cotangents), forward.avals, strict=True)
    return [jnp.broadcast_to(total, aval.shape) for total, aval in totals]


exact_sum: Operation = Operation(
    "exact_sum",
    shape=lambda plan, shape: (1, *shape[1:]),
    transpose=_transpose,
    on_mesh=exact_on_mesh.exact_sum,
    linearise=_linearise,
    by_rows=True,
    batch_together=True,
)
