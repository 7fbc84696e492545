"""The collective primitives. Each is a shape rule and a transpose."""

import jax
import jax.numpy as jnp
from jax import lax

from . import operators
from .plan import Plan
from .primitive import Arrays, Forward, Operation, Shape
from .slopes import slopes


def _products_before(plan: Plan, leaves: Arrays) -> Arrays:
    first = plan.comm.rank == (plan.comm.size - 1 if plan.reverse else 0)
    return [product + first for product in scan.bind(plan.replace(exclusive=True), leaves)]


def _is_linear(plan: Plan) -> bool:
    return all(op in ("sum", "mean") for op in plan.ops)


def _linearise_reduction(
    operation: Operation, plan: Plan, leaves: Arrays, results: Arrays, tangents: Arrays
) -> Arrays:
    if _is_linear(plan):
        return operation.bind_tangents(plan, tangents, results[:1])
    everyone = plan.replace(root=None)
    if plan.ops[0] == "prod":  # the product of the others, without dividing by a zero
        before = _products_before(everyone, leaves)
        after = _products_before(everyone.replace(reverse=True), leaves)
        factors = [a * b for a, b in zip(before, after, strict=True)]
    else:
        totals = results if operation is allreduce else allreduce.bind(everyone, leaves)
        factors = slopes(
            plan.ops[0], leaves, totals, lambda n: allreduce.bind(everyone.using("sum"), n)
        )
    weighted = [factor * tangent for factor, tangent in zip(factors, tangents, strict=True)]
    return operation.bind_tangents(plan.using("sum"), weighted, results[:1])


def _linearise_scan(
    _: Operation, plan: Plan, leaves: Arrays, results: Arrays, tangents: Arrays
) -> Arrays:
    """Each rank weighs the operands differently, so one that is not linear gathers them."""
    if _is_linear(plan):
        return scan.bind_tangents(plan, tangents, results[:1])
    op, rank, moving = (
        plan.ops[0],
        plan.comm.rank,
        plan.replace(ops=(), exclusive=False, reverse=False),
    )
    ahead = (jnp.arange(plan.comm.size) - rank) * (-1 if plan.reverse else 1)
    rows = allgather.bind(moving, [leaf[None] for leaf in leaves])
    dots = allgather.bind_tangents(moving, [dot[None] for dot in tangents], rows[:1])

    def tangent(x: jax.Array, y: jax.Array, dot: jax.Array) -> jax.Array:
        counted = (ahead <= -int(plan.exclusive)).reshape(-1, *[1] * y.ndim)
        x = jnp.where(counted, x, operators.identity(op, x.dtype))
        dot = jnp.where(counted, dot, 0)
        if op == "prod":
            return jax.jvp(lambda x: x.prod(0), (x,), (dot,))[1]
        (factor,) = slopes(op, [x], [y], lambda found: [(counted * found[0]).sum(0)])
        return (factor * dot).sum(0)

    return [tangent(*each) for each in zip(rows, results, dots, strict=True)]


def _undo_mean(plan: Plan, cotangents: Arrays) -> Arrays:
    pairs = zip(plan.ops, cotangents, strict=True)
    return [leaf / plan.comm.size if op == "mean" else leaf for op, leaf in pairs]


def _transpose_allgather(plan: Plan, cotangents: Arrays, _: Forward) -> Arrays:
    if plan.counts is None:
        return reduce_scatter.bind(plan.using("sum"), cotangents)
    start = sum(plan.counts[: plan.comm.rank])
    totals = allreduce.bind(plan.using("sum"), cotangents)
    return [lax.slice_in_dim(total, start, start + plan.rows(plan.comm.rank)) for total in totals]


def _transpose_alltoallv(plan: Plan, cotangents: Arrays, forward: Forward) -> Arrays:
    received = alltoall.bind(plan.replace(labels=("",)), forward.controls)
    return alltoallv.bind(
        plan.replace(capacity=forward.avals[0].shape[0]), [*cotangents, *received]
    )[:-1]


def _root(plan: Plan) -> list[int]:
    return [plan.root or 0]


def _root_and_counts(plan: Plan) -> list[int]:
    return [plan.root or 0, *(plan.counts or ())]


def _neighbours(plan: Plan) -> list[int]:
    """The destination and the source of a shift, with -1 for nobody."""
    rank, size, offset = plan.comm.rank, plan.comm.size, plan.offset or 0
    peers = rank + offset, rank - offset
    return [peer % size if plan.periodic or 0 <= peer < size else -1 for peer in peers]


def _gathered_shape(plan: Plan, shape: Shape) -> Shape:
    """Off the root there are no rows."""
    return (plan.all_rows() if plan.root in (None, plan.comm.rank) else 0, *shape[1:])


def _scattered_shape(plan: Plan, shape: Shape) -> Shape:
    return (plan.rows(plan.comm.rank), *shape[1:])


barrier = Operation("barrier")

allreduce: Operation = Operation(
    "allreduce",
    transpose=lambda plan, cts, _: allreduce.bind(plan, cts),
    linearise=_linearise_reduction,
    parameters=lambda plan: [plan.bound] if "bounded_count" in plan.ops else [],
)

reduce: Operation = Operation(
    "reduce",
    transpose=lambda plan, cts, _: _undo_mean(plan, bcast.bind(plan.replace(ops=()), cts)),
    linearise=_linearise_reduction,
    parameters=_root,
)

bcast: Operation = Operation(
    "bcast",
    transpose=lambda plan, cts, _: reduce.bind(plan.using("sum"), cts),
    parameters=_root,
)

scan: Operation = Operation(
    "scan",
    transpose=lambda plan, cts, _: scan.bind(plan.replace(reverse=not plan.reverse), cts),
    linearise=_linearise_scan,
    parameters=lambda plan: [plan.exclusive, plan.reverse],
)

shift: Operation = Operation(
    "shift",
    shape=lambda plan, shape: shape,
    transpose=lambda plan, cts, _: shift.bind(plan.replace(offset=-(plan.offset or 0)), cts),
    parameters=_neighbours,
)

allgather: Operation = Operation(
    "allgather",
    shape=_gathered_shape,
    transpose=_transpose_allgather,
    parameters=_root_and_counts,
    by_rows=True,
)

reduce_scatter: Operation = Operation(
    "reduce_scatter",
    shape=_scattered_shape,
    transpose=lambda plan, cts, _: allgather.bind(plan.replace(ops=()), _undo_mean(plan, cts)),
    linearise=_linearise_reduction,
    by_rows=True,
)

gather: Operation = Operation(
    "gather",
    shape=_gathered_shape,
    transpose=lambda plan, cts, _: scatter.bind(plan, cts),
    parameters=_root_and_counts,
    by_rows=True,
)

scatter: Operation = Operation(
    "scatter",
    shape=_scattered_shape,
    transpose=lambda plan, cts, _: gather.bind(plan, cts),
    parameters=_root_and_counts,
    by_rows=True,
)

alltoall: Operation = Operation(
    "alltoall",
    shape=lambda plan, shape: shape,
    transpose=lambda plan, cts, _: alltoall.bind(plan, cts),
    parameters=_root_and_counts,
    by_rows=True,
)

alltoallv: Operation = Operation(
    "alltoallv",
    shape=lambda plan, shape: (plan.capacity, *shape[1:]),
    transpose=_transpose_alltoallv,
    num_controls=1,
    reports=lambda plan: [jax.core.ShapedArray((plan.comm.size,), jnp.result_type(int))],
    by_rows=True,
)
