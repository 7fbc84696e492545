"""The primitives that work in place, with their derivatives."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from .plan import Phase, Plan
from .primitive import Arrays, Operation

LINEAR = ("sum", "mean")


def ties(x: Array, extreme: Array) -> Array:
    """1 where ``x`` is the maximum or minimum, else 0, in a type that can count."""
    found = (x == extreme) | (jnp.isnan(x) & jnp.isnan(extreme))
    return found.astype(jnp.promote_types(x.real.dtype, jnp.float32))


def softmax_weight(x: Array, log_sum: Array) -> Array:
    """exp(x - log_sum), which is 0 where nothing has any weight."""
    return jnp.exp(x - jnp.where(jnp.isneginf(log_sum.real), 0, log_sum))


def _slopes(plan: Plan, leaves: Arrays, totals: Callable[[], Arrays]) -> Arrays:
    """The derivative of the reduction over all ranks by this rank's operand."""
    if plan.ops[0] == "logaddexp":
        return [softmax_weight(x, y) for x, y in zip(leaves, totals(), strict=True)]
    found = [ties(x, y) for x, y in zip(leaves, totals(), strict=True)]
    counts = allreduce.bind(plan.replace(root=None).using("sum"), found)
    return [(f / n).astype(x.dtype) for f, n, x in zip(found, counts, leaves, strict=True)]


def linearise_reduction(
    operation: Operation, plan: Plan, leaves: Arrays, results: Arrays, tangents: Arrays
) -> Arrays:
    def totals() -> Arrays:
        return (
            results if operation is allreduce else allreduce.bind(plan.replace(root=None), leaves)
        )

    if plan.ops and plan.ops[0] not in LINEAR:
        tangents = [s * t for s, t in zip(_slopes(plan, leaves, totals), tangents, strict=True)]
        plan = plan.using("sum")
    return operation.bind(plan.replace(phase=Phase.TANGENT), tangents)


def undo_mean(plan: Plan, cotangents: Arrays) -> Arrays:
    pairs = zip(plan.ops, cotangents, strict=True)
    return [leaf / plan.comm.size if op == "mean" else leaf for op, leaf in pairs]


def _root(plan: Plan) -> list[int]:
    assert plan.root is not None
    return [plan.root]


barrier = Operation("barrier")

allreduce: Operation = Operation(
    "allreduce",
    transpose=lambda plan, cotangents: allreduce.bind(plan, cotangents),
    linearise=linearise_reduction,
)

reduce: Operation = Operation(
    "reduce",
    transpose=lambda plan, cts: undo_mean(plan, bcast.bind(plan.replace(ops=()), cts)),
    linearise=linearise_reduction,
    parameters=_root,
)

bcast: Operation = Operation(
    "bcast",
    transpose=lambda plan, cotangents: reduce.bind(plan.using("sum"), cotangents),
    parameters=_root,
)
