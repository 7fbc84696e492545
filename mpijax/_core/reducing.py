"""What the reducing collectives share: named operators, and operators given as functions."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from . import operators
from .leaves import Leaves, PyTree
from .mpi import MPI
from .plan import Plan
from .primitive import Arrays


def is_function(op: Any) -> bool:
    return callable(op) and not isinstance(op, MPI.Op)


def prepare(plan: Plan, x: PyTree, op: Any) -> tuple[Plan, Leaves]:
    name = operators.name_of(op)
    for leaf in jax.tree.leaves(x):
        operators.check_dtype(name, leaf)
    leaves = Leaves(x, as_truths=name in operators.LOGICAL)
    return plan.replace(labels=leaves.labels).using(operators.LOGICAL.get(name, name)), leaves


def reduce_with(bind: Callable[[Plan, Arrays], Arrays], plan: Plan, x: PyTree, op: Any) -> PyTree:
    """Runs a reduction with a named operator."""
    plan, leaves = prepare(plan, x, op)
    return leaves.form.rebuild(bind(plan, leaves.arrays))


def fold(op: Callable[[Array, Array], Array], rows: Array) -> Array:
    """Folds the rows, which are the ranks' arrays, from the first to the last."""

    def step(total: Array, row: Array) -> tuple[Array, None]:
        result = op(total, row)
        if jax.typeof(result).update(weak_type=False) != jax.typeof(row).update(weak_type=False):
            raise TypeError(
                f"mpijax: op must keep the shape and dtype of its arguments, but turned "
                f"{jax.typeof(row)} into {jax.typeof(result)}"
            )
        return result, None

    return jax.lax.scan(step, rows[0], rows[1:])[0] if len(rows) > 1 else rows[0]
