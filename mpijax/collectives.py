"""Collective operations."""

from typing import Any

import jax

from ._core import checks, operations, operators
from ._core.dispatch import public
from ._core.leaves import PyTree, as_arrays
from ._core.plan import Plan
from ._core.primitive import Operation, plan_for
from .comm import CommLike, resolve


def reduce_with(operation: Operation, plan: Plan, x: PyTree, op: Any) -> PyTree:
    """Runs a reduction with a named operator."""
    name = operators.name_of(op)
    leaves = jax.tree.leaves(x)
    for leaf in leaves:
        operators.check_dtype(name, leaf)
    plan = plan.replace(ops=(operators.LOGICAL.get(name, name),) * len(leaves))
    if name not in operators.LOGICAL:
        return operation(plan, x)
    truths = operation(plan, jax.tree.map(lambda leaf: leaf.astype(bool), x))
    return jax.tree.map(lambda truth, leaf: truth.astype(leaf.dtype), truths, x)


@public("op")
def allreduce(x: PyTree, op: Any = "sum", *, comm: CommLike = None) -> PyTree:
    """Combines the ranks' ``x`` element by element, and gives every rank the same bits.

    With ``x = [1, 2] | [3, 4]`` on two ranks, both get ``[4, 6]``.
    """
    return reduce_with(operations.allreduce, plan_for("allreduce", comm), as_arrays(x), op)


@public("root")
def bcast(x: PyTree, root: int = 0, *, comm: CommLike = None) -> PyTree:
    """Gives every rank the root's ``x``. The others pass any values of the same shape and dtype."""
    root = checks.member(root, "root", resolve(comm))
    return operations.bcast(plan_for("bcast", comm, root=root), as_arrays(x))


@public()
def barrier(*, comm: CommLike = None) -> None:
    """Waits until all ranks have reached this call."""
    operations.barrier(plan_for("barrier", comm), ())
