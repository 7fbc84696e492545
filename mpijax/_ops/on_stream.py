"""Builds the reductions that NCCL lacks out of calls that NCCL has, and XLA's own operations.

All the work is then queued on the CUDA stream, and the host never waits for the GPU.

An allreduce with an unsupported operator becomes an alltoall, a local merge and an allgather. Each
rank merges one chunk of the operand, so the memory does not grow with the number of ranks. Each
chunk is computed on one rank only, so all ranks get identical bits even if their compiled programs
round differently.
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

# The results of these operators can reveal an error: a value on which the ranks disagree, or a
# count that is out of range. The `verify` handler inspects the results and reports the error.
_VERIFIED_OPS = ("agreed", "bounded_count")

_verify = Operation("verify")


def _nccl_supports(op: str, dtype: Any) -> bool:
    """Returns whether NCCL has this reduction. ``reduction_for`` in csrc/gpu/nccl.cc must agree."""
    if dtype == jnp.bool_:
        return op != "bxor"
    if dtype.itemsize == 2:
        return False
    if jnp.issubdtype(dtype, jnp.integer):
        return op in ("sum", "prod", "max", "min")
    return op == "sum" or (op == "prod" and dtype.kind == "f")


def _as_chunks(leaf: Array, merge: Merge, size: int) -> Array:
    """Splits a leaf into one chunk for each rank, padding with zeros whose results are dropped.

    The result has shape (ranks, entries), or (ranks, entries, fields) if the entries are records.
    """
    entries = leaf.reshape(-1, *[merge.fields] * bool(merge.fields))
    padding = [(0, -len(entries) % size)] + [(0, 0)] * (entries.ndim - 1)
    return jnp.pad(entries, padding).reshape(size, -(-len(entries) // size), *entries.shape[1:])


def _fold(merge: Merge, rows: Array) -> Array:
    """Merges the ranks' rows pairwise in rank order, and returns an array with one row."""
    dtype = rows.dtype
    if merge.fields and is_inexact(rows):
        rows = rows.astype(jnp.promote_types(dtype, jnp.float64))
    while (count := len(rows)) > 1:
        rows = jnp.concatenate(
            [merge.function(rows[: count - 1 : 2], rows[1::2]), rows[count // 2 * 2 :]]
        )
    return rows.astype(dtype)


def _allreduce_by_chunks(plan: Plan[Any], leaves: Arrays) -> Arrays:
    """Computes an allreduce as an alltoall, a local merge of one chunk, and an allgather."""
    merges, moving = [MERGES[op] for op in plan.options.ops], plan.using(move.Blocks())
    chunks = [_as_chunks(*pair, plan.comm.size) for pair in zip(leaves, merges, strict=True)]
    own = list(map(_fold, merges, move.alltoall.bind(moving, chunks)))
    joined = zip(move.allgather.bind(moving, own), leaves, strict=True)
    return [rows.ravel()[: leaf.size].reshape(leaf.shape) for rows, leaf in joined]


def _divided(total: Array, size: int) -> Array:
    """Returns ``total / size``.

    The parts of a complex number are divided separately, because a complex division would turn an
    infinite part into NaN.
    """
    if jnp.iscomplexobj(total):
        return lax.complex(total.real / size, total.imag / size)
    return total / size


def _for_nccl(op: str, dtype: Any) -> tuple[str, Any]:
    """Returns the operator and the dtype with which a reduction is sent.

    A mean is sent as a sum. Sums and products of half-precision floats are computed in float32.
    """
    op = "sum" if op == "mean" else op
    is_widened = op in ("sum", "prod") and dtype in (jnp.float16, jnp.bfloat16)
    return op, jnp.dtype(jnp.float32) if is_widened else dtype


def _reduce(operation: Operation, plan: Plan[Any], *leaves: Array) -> Arrays:
    """Reduces each leaf with NCCL's own operator if there is one, and otherwise by chunks."""
    given = plan.options.ops
    ops, dtypes = zip(*map(_for_nccl, given, (leaf.dtype for leaf in leaves)), strict=True)
    # Add the original operators, dtypes and shapes to the description that the ranks compare.
    # Converting and padding the operands could otherwise hide a mismatch between the ranks.
    own = [f"{op} of {x.dtype}{list(x.shape)}" for op, x in zip(given, leaves, strict=True)]
    plan = plan.replace(remark=f"for the {', '.join(own)} {plan.remark}".strip()).but(ops=ops)
    values = [leaf.astype(dtype) for leaf, dtype in zip(leaves, dtypes, strict=True)]
    direct = [i for i, op in enumerate(ops) if _nccl_supports(op, values[i].dtype)]

    def update(chosen: list[int], call: Callable[[Plan[Any], Arrays], Arrays]) -> None:
        results = call(plan.select(chosen), [values[i] for i in chosen]) if chosen else []
        for i, result in zip(chosen, results, strict=True):
            values[i] = result

    update(direct, lambda plan, x: operation.bind(plan.but(agreed=""), x))
    update(sorted(set(range(len(ops))) - set(direct)), _allreduce_by_chunks)
    update([i for i, op in enumerate(ops) if op in _VERIFIED_OPS], _verify.bind)
    return [
        (_divided(value, plan.comm.size) if op == "mean" else value).astype(leaf.dtype)
        for op, value, leaf in zip(given, values, leaves, strict=True)
    ]


def _nccl_supports_all(kinds: Iterable[tuple[str, Any]]) -> bool:
    return all(_nccl_supports(*kind) for kind in kinds)


def composed(operation: Operation, plan: Plan[Any], avals: Sequence[Any]) -> Any:
    """Returns the implementation of a reduction for NCCL, as ``Operation.composed`` requires.

    The result is None if NCCL supports the call as it is, or if the call cannot be built from
    NCCL's calls. Only an allreduce can be merged by chunks. Other reductions are rewritten only if
    ``_for_nccl`` makes all their leaves supported.
    """
    kinds = [(op, aval.dtype) for op, aval in zip(plan.options.ops, avals, strict=True)]
    can_merge = operation.name == "allreduce" and "logaddexp" not in plan.options.ops
    if not _nccl_supports_all(kinds) and (
        can_merge or _nccl_supports_all(_for_nccl(*kind) for kind in kinds)
    ):
        return functools.partial(_reduce, operation, plan)
    return None
