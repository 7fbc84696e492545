"""The primitives for collectives that combine the ranks' data, and their derivatives."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from .. import _native
from .._arrays.leaves import Leaves, PyTree
from .._primitive.operation import Arrays, Forward, Operation
from .._primitive.plan import Options, Plan, in_words
from . import move, on_mesh, on_stream, operators
from .partial_derivatives import partial_derivatives

_OPERATOR_CODES = {name: code for code, name in enumerate(_native.operator_names())}


class CountErrors(NamedTuple):
    """The error messages for a "bounded_count" leaf whose total over the ranks is out of range.

    All ranks raise the error. The handler replaces ``{}`` in a message with the total count.
    """

    if_none: str = ""
    if_limit_is_zero: str = ""
    if_above_limit: str = ""
    if_above_int32: str = "{} samples overflow int32; enable jax_enable_x64"


@dataclasses.dataclass(frozen=True)
class Reduction(Options):
    """The options of a reduction or a scan.

    Attributes:
        ops: The name of the operator for each leaf.
        root: The rank that receives the result, or None if all ranks receive a result.
        exclusive: Whether a scan leaves out this rank's own operand.
        reverse: Whether a scan runs from the last rank to the first.
        count_errors: The error messages for a leaf whose operator is "bounded_count".
        agreed: For a leaf whose operator is "agreed", which checks that all ranks hold the same
            value, the name of that value in the error message.
        quotients: Whether the leaves come in pairs of a total and its divisor.
    """

    ops: tuple[str, ...] = ()
    root: int | None = None
    exclusive: bool = False
    reverse: bool = False
    count_errors: CountErrors = CountErrors()
    agreed: str = ""
    quotients: bool = False

    def shared(self) -> list[str]:
        op = "/".join(self.ops if len(set(self.ops)) > 1 else self.ops[:1]) or None
        return in_words(op=op, root=self.root, exclusive=self.exclusive, reverse=self.reverse)

    def attributes(self, plan: Plan) -> dict[str, Any]:
        return {
            "operators": [_OPERATOR_CODES[op] for op in self.ops],
            "root": self.root,
            "exclusive": self.exclusive,
            "reverse": self.reverse,
            "agreed": self.agreed,
            **(self.count_errors._asdict() if "bounded_count" in self.ops else {}),
        }

    def select(self, leaves: Sequence[int]) -> Self:
        return dataclasses.replace(self, ops=tuple(self.ops[i] for i in leaves))


def summing(plan: Plan, op: str = "sum", root: int | None = None) -> Plan[Reduction]:
    """Returns a plan that sums each leaf of ``plan``, or averages each leaf if ``op`` is "mean"."""
    return plan.using(Reduction((op,) * len(plan.labels), root))


def prepare(plan: Plan[Reduction], x: PyTree, op: Any) -> tuple[Plan[Reduction], Leaves]:
    """Validates ``op`` for the dtypes of ``x``, and returns the completed plan and the leaves."""
    name = operators.name_of(op)
    for leaf in jax.tree.leaves(x):
        operators.check_dtype(name, leaf)
    leaves = Leaves(x, as_bool=name in operators.LOGICAL)
    ops = (operators.LOGICAL.get(name, name),) * len(leaves.arrays)
    return plan.replace(labels=leaves.labels).but(ops=ops), leaves


def reduce_with(operation: Operation, plan: Plan[Reduction], x: PyTree, op: Any) -> PyTree:
    """Reduces the pytree ``x`` with a named operator, and returns a matching pytree."""
    plan, leaves = prepare(plan, x, op)
    return leaves.form.rebuild(operation.bind(plan, leaves.arrays))


def _products_before(plan: Plan[Reduction], leaves: Arrays) -> Arrays:
    """Returns the product of the operands of the ranks that precede this rank in scan order."""
    first = plan.comm.rank == (plan.comm.size - 1 if plan.options.reverse else 0)
    # The exclusive scan leaves zeros on the first rank, where the empty product must be 1.
    return [product + first for product in scan.bind(plan.but(exclusive=True), leaves)]


def _is_linear(plan: Plan[Reduction]) -> bool:
    return all(op in ("sum", "mean") for op in plan.options.ops)


def _linearise_reduction(
    operation: Operation, plan: Plan[Reduction], leaves: Arrays, results: Arrays, tangents: Arrays
) -> Arrays:
    """Returns the tangents of the results of ``allreduce``, ``reduce`` or ``reduce_scatter``.

    For a nonlinear operator, each rank multiplies its tangent by the partial derivative with
    respect to its own operand, and the products are summed over the ranks.
    """
    if _is_linear(plan):
        return operation.bind_tangents(plan, tangents, results[:1])
    everyone = plan.but(root=None)
    # The partial derivative of a product is the product of the other ranks' operands. Two scans
    # compute that product without a division, which would fail for a zero operand.
    if plan.options.ops[0] == "prod":
        before = _products_before(everyone, leaves)
        after = _products_before(everyone.but(reverse=True), leaves)
        factors = [a * b for a, b in zip(before, after, strict=True)]
    else:
        totals = results if operation is allreduce else allreduce.bind(everyone, leaves)
        factors = partial_derivatives(
            plan.options.ops[0], leaves, totals, lambda n: allreduce.bind(summing(everyone), n)
        )
    weighted = [factor * tangent for factor, tangent in zip(factors, tangents, strict=True)]
    return operation.bind_tangents(summing(plan, root=plan.options.root), weighted, results[:1])


def _linearise_scan(
    _: Operation, plan: Plan[Reduction], leaves: Arrays, results: Arrays, tangents: Arrays
) -> Arrays:
    """Returns the tangents of the results of ``scan``.

    For a nonlinear operator, each rank's result has different partial derivatives. Every rank
    therefore gathers all operands and tangents, and computes its own tangent locally.
    """
    if _is_linear(plan):
        return scan.bind_tangents(plan, tangents, results[:1])
    op, rank, moving = plan.options.ops[0], plan.comm.rank, plan.using(move.Blocks())
    ahead = (jnp.arange(plan.comm.size) - rank) * (-1 if plan.options.reverse else 1)
    rows = move.allgather.bind(moving, [leaf[None] for leaf in leaves])
    dots = move.allgather.bind_tangents(moving, [dot[None] for dot in tangents], rows[:1])

    def tangent(x: jax.Array, y: jax.Array, dot: jax.Array) -> jax.Array:
        counted = (ahead <= -int(plan.options.exclusive)).reshape(-1, *[1] * y.ndim)
        x = jnp.where(counted, x, operators.identity(op, x.dtype))
        dot = jnp.where(counted, dot, 0)
        if op == "prod":
            return jax.jvp(lambda x: x.prod(0), (x,), (dot,))[1]
        (factor,) = partial_derivatives(op, [x], [y], lambda found: [(counted * found[0]).sum(0)])
        return (factor * dot).sum(0)

    return [tangent(*each) for each in zip(rows, results, dots, strict=True)]


def _scale_for_mean(plan: Plan[Reduction], cotangents: Arrays) -> Arrays:
    """Divides the cotangents of the leaves whose operator is "mean" by the number of ranks."""
    pairs = zip(plan.options.ops, cotangents, strict=True)
    return [leaf / plan.comm.size if op == "mean" else leaf for op, leaf in pairs]


def _transpose_reduce(plan: Plan[Reduction], cotangents: Arrays, _: Forward) -> Arrays:
    return _scale_for_mean(
        plan, move.bcast.bind(plan.using(move.Blocks(plan.options.root)), cotangents)
    )


def _transpose_reduce_scatter(plan: Plan[Reduction], cotangents: Arrays, _: Forward) -> Arrays:
    return move.allgather.bind(plan.using(move.Blocks()), _scale_for_mean(plan, cotangents))


def _transpose_bcast(plan: Plan[move.Blocks], cotangents: Arrays, _: Forward) -> Arrays:
    return reduce.bind(summing(plan, root=plan.options.root), cotangents)


def _transpose_allgather(plan: Plan[move.Blocks], cotangents: Arrays, _: Forward) -> Arrays:
    """Sums the cotangents over the ranks, and returns this rank's rows of the sum."""
    counts, rank = plan.options.counts, plan.comm.rank
    if counts is None:
        return reduce_scatter.bind(summing(plan), cotangents)
    start, end = sum(counts[:rank]), sum(counts[: rank + 1])
    totals = allreduce.bind(summing(plan), cotangents)
    return [lax.slice_in_dim(total, start, end) for total in totals]


move.bcast.transpose = _transpose_bcast
move.allgather.transpose = _transpose_allgather

allreduce: Operation = Operation(
    "allreduce",
    transpose=lambda plan, cts, _: allreduce.bind(plan, cts),
    on_mesh=on_mesh.allreduce,
    linearise=_linearise_reduction,
    composed=on_stream.composed,
)

reduce = Operation(
    "reduce",
    transpose=_transpose_reduce,
    on_mesh=on_mesh.reduce,
    linearise=_linearise_reduction,
    composed=on_stream.composed,
)

scan: Operation = Operation(
    "scan",
    transpose=lambda plan, cts, _: scan.bind(plan.but(reverse=not plan.options.reverse), cts),
    on_mesh=on_mesh.scan,
    linearise=_linearise_scan,
)

reduce_scatter = Operation(
    "reduce_scatter",
    shape=lambda plan, shape: (1, *shape[1:]),
    transpose=_transpose_reduce_scatter,
    on_mesh=on_mesh.reduce_scatter,
    linearise=_linearise_reduction,
    by_rows=True,
    composed=on_stream.composed,
)
