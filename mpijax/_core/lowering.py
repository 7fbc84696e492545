"""Lowers an operation to its custom call. csrc/handlers/ reads what this writes."""

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax.extend.mlir import ir

from .. import _native
from .jax_internals import TOKEN
from .plan import Phase, Plan

if TYPE_CHECKING:
    from .primitive import Operation

_OPERATOR_CODES = {name: code for code, name in enumerate(_native.operator_names())}
_PHASES = {Phase.VALUE: "", Phase.TANGENT: "tangent of ", Phase.COTANGENT: "backward pass of "}


def describe(operation: "Operation", plan: Plan, avals: Sequence[Any]) -> str:
    """The call in words. Its hash is the signature that the ranks compare."""
    parts = []
    for i, (label, aval) in enumerate(zip(plan.labels, avals, strict=False)):
        stands_in = operation.batch_together and (i >= plan.num_sent or operation.name == "irecv")
        shape = aval.shape[:-1] if stands_in else aval.shape[operation.by_rows :]
        parts.append(f"{label} {aval.dtype}{list(shape)}".strip())
    if operation.by_rows:
        parts = [f"rows of {', '.join(parts)}"]
    parts += plan.options()
    plain = plan.name in (operation.name, f"{operation.name}v", "send", "recv")
    through = "" if plain else f" by {operation.name}"
    return f"{_PHASES[plan.phase]}{plan.name}{through}({', '.join(parts)})"


def signature(what: str) -> int:
    return int.from_bytes(hashlib.blake2b(what.encode(), digest_size=8).digest(), signed=True)


def _integers(values: Sequence[int]) -> Any:
    return ir.DenseI64ArrayAttr.get([int(value) for value in values])


def _aliases(avals: Sequence[Any]) -> dict[int, int]:
    """For an operand that is still needed XLA adds a copy, which takes a millisecond to compile.

    So among many leaves the small ones are not aliased, and the handler copies them.
    """
    few = len(avals) <= 128
    return {i: i for i, aval in enumerate(avals) if few or aval.size * aval.dtype.itemsize > 4096}


def lower(
    operation: "Operation", ctx: Any, operands: Sequence[Any], token: Any, plan: Plan
) -> tuple[Sequence[Any], Any]:
    what = describe(operation, plan, ctx.avals_in)
    header = [plan.comm._id, plan.comm._layout, signature(what), *operation.parameters(plan)]
    rule = jax.ffi.ffi_lowering(
        f"mpijax_{operation.name}",
        has_side_effect=True,
        operand_output_aliases={} if operation.shape else _aliases(ctx.avals_in),
        backend_config={
            "header": _integers(header),
            "operators": _integers([_OPERATOR_CODES[op] for op in plan.ops]),
            "what": ir.StringAttr.get(what),
            "site": ir.StringAttr.get(plan.site),
        },
    )
    with_token = ctx.replace(avals_in=[*ctx.avals_in, TOKEN], avals_out=[*ctx.avals_out, TOKEN])
    *results, token = rule(with_token, *operands, token)
    return results, token
