"""Builds the reductions that NCCL lacks out of calls that NCCL has, and XLA's own operations.

All the work is then queued on the CUDA stream, and the host never waits for the GPU. An allreduce
with an unsupported operator becomes an alltoall, a local merge and an allgather; see folds.py.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from .._primitive.operation import Arrays, Operation
from .._primitive.plan import Plan
from . import move
from .folds import as_received, as_sent, by_chunks, fold_of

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


def _allreduce_by_chunks(plan: Plan[Any], leaves: Arrays) -> Arrays:
    """Computes an allreduce as an alltoall, a local merge of one chunk, and an allgather."""
    moving = plan.using(move.Blocks())
    moves = (functools.partial(each.bind, moving) for each in (move.alltoall, move.allgather))
    return by_chunks(leaves, list(map(fold_of, plan.options.ops)), plan.comm.size, *moves)


def _reduce(operation: Operation, plan: Plan[Any], *leaves: Array) -> Arrays:
    """Reduces each leaf with NCCL's own operator if there is one, and otherwise by chunks."""
    given = plan.options.ops
    ops, dtypes = zip(*map(as_sent, given, (leaf.dtype for leaf in leaves)), strict=True)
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
        as_received(op, value, leaf.dtype, plan.comm.size)
        for op, value, leaf in zip(given, values, leaves, strict=True)
    ]


def _nccl_supports_all(kinds: Iterable[tuple[str, Any]]) -> bool:
    return all(_nccl_supports(*kind) for kind in kinds)


def composed(operation: Operation, plan: Plan[Any], avals: Sequence[Any]) -> Any:
    """Returns the implementation of a reduction for NCCL, as ``Operation.composed`` requires.

    The result is None if NCCL supports the call as it is, or if the call cannot be built from
    NCCL's calls. Only an allreduce can be merged by chunks. Other reductions are rewritten only if
    ``as_sent`` makes all their leaves supported.
    """
    kinds = [(op, aval.dtype) for op, aval in zip(plan.options.ops, avals, strict=True)]
    can_merge = operation.name == "allreduce" and "logaddexp" not in plan.options.ops
    if not _nccl_supports_all(kinds) and (
        can_merge or _nccl_supports_all(as_sent(*kind) for kind in kinds)
    ):
        return functools.partial(_reduce, operation, plan)
    return None
