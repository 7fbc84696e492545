"""Reductions that NCCL lacks, made of calls that it has, so that nothing waits for the stream.

Each rank merges one share of the operand, and all get that rank's bits. So the memory does not
grow with the ranks, and it does not matter if their programs round differently.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .._arrays.leaves import is_inexact
from .._primitive.operation import Arrays, Operation
from .._primitive.plan import Plan
from . import move
from .merges import MERGES, Merge

_CHECKED = ("agreed", "bounded_count")

_verify = Operation("verify")


def _is_nccls(op: str, dtype: Any) -> bool:
    """As ``reduction_for`` in csrc/gpu/nccl.cc has it."""
    if dtype == jnp.bool_:
        return op != "bxor"
    if dtype.itemsize == 2:
        return False
    if jnp.issubdtype(dtype, jnp.integer):
        return op in ("sum", "prod", "max", "min")
    return op == "sum" or (op == "prod" and dtype.kind == "f")


def _as_shares(leaf: Array, merge: Merge, size: int) -> Array:
    """(rank, entry of its share, field of a record). The padding's results are dropped."""
    entries = leaf.reshape(-1, *[merge.fields] * bool(merge.fields))
    padding = [(0, -len(entries) % size)] + [(0, 0)] * (entries.ndim - 1)
    return jnp.pad(entries, padding).reshape(size, -(-len(entries) // size), *entries.shape[1:])


def _fold(merge: Merge, rows: Array) -> Array:
    """Pair by pair, in the order of the ranks. Gives one row."""
    dtype = rows.dtype
    if merge.fields and is_inexact(rows):
        rows = rows.astype(jnp.promote_types(dtype, jnp.float64))
    while (count := len(rows)) > 1:
        rows = jnp.concatenate(
            [merge.function(rows[: count - 1 : 2], rows[1::2]), rows[count // 2 * 2 :]]
        )
    return rows.astype(dtype)


def _merged(plan: Plan[Any], leaves: Arrays) -> Arrays:
    merges, moving = [MERGES[op] for op in plan.options.ops], plan.using(move.Blocks())
    shares = [_as_shares(*pair, plan.comm.size) for pair in zip(leaves, merges, strict=True)]
    own = list(map(_fold, merges, move.alltoall.bind(moving, shares)))
    joined = zip(move.allgather.bind(moving, own), leaves, strict=True)
    return [rows.ravel()[: leaf.size].reshape(leaf.shape) for rows, leaf in joined]


def _divided(total: Array, size: int) -> Array:
    """By parts, since a complex quotient would make NaN of an infinite one."""
    if jnp.iscomplexobj(total):
        return lax.complex(total.real / size, total.imag / size)
    return total / size


def _for_nccl(op: str, dtype: Any) -> tuple[str, Any]:
    """A mean travels as a sum, and half precision adds and multiplies in single."""
    op = "sum" if op == "mean" else op
    is_widened = op in ("sum", "prod") and dtype in (jnp.float16, jnp.bfloat16)
    return op, jnp.dtype(jnp.float32) if is_widened else dtype


def _reduce(operation: Operation, plan: Plan[Any], *leaves: Array) -> Arrays:
    given = plan.options.ops
    ops, dtypes = zip(*map(_for_nccl, given, (leaf.dtype for leaf in leaves)), strict=True)
    # What travels would hide a difference between the ranks' own operands.
    own = [f"{op} of {x.dtype}{list(x.shape)}" for op, x in zip(given, leaves, strict=True)]
    plan = plan.replace(remark=f"for the {', '.join(own)} {plan.remark}".strip()).but(ops=ops)
    values = [leaf.astype(dtype) for leaf, dtype in zip(leaves, dtypes, strict=True)]
    direct = [i for i, op in enumerate(ops) if _is_nccls(op, values[i].dtype)]

    def update(chosen: list[int], call: Callable[[Plan[Any], Arrays], Arrays]) -> None:
        results = call(plan.select(chosen), [values[i] for i in chosen]) if chosen else []
        for i, result in zip(chosen, results, strict=True):
            values[i] = result

    update(direct, lambda plan, x: operation.bind(plan.but(agreed=""), x))
    update(sorted(set(range(len(ops))) - set(direct)), _merged)
    update([i for i, op in enumerate(ops) if op in _CHECKED], _verify.bind)
    return [
        (_divided(value, plan.comm.size) if op == "mean" else value).astype(leaf.dtype)
        for op, value, leaf in zip(given, values, leaves, strict=True)
    ]


def _are_nccls(kinds: Iterable[tuple[str, Any]]) -> bool:
    return all(_is_nccls(*kind) for kind in kinds)


def composed(operation: Operation, plan: Plan[Any], avals: Sequence[Any]) -> Any:
    """For ``Operation.composed``. Only an allreduce is merged by shares."""
    kinds = [(op, aval.dtype) for op, aval in zip(plan.options.ops, avals, strict=True)]
    can_merge = operation.name == "allreduce" and "logaddexp" not in plan.options.ops
    if not _are_nccls(kinds) and (can_merge or _are_nccls(_for_nccl(*kind) for kind in kinds)):
        return functools.partial(_reduce, operation, plan)
    return None
