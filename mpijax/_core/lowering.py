"""Lowers an operation to its custom call. csrc/handlers/ reads what this writes."""

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax.extend.mlir import ir

from .. import _native
from .jax_internals import EFFECT, TOKEN, pass_token
from .plan import Phase, Plan

if TYPE_CHECKING:
    from .primitive import Operation

_OPERATOR_CODES = {name: code for code, name in enumerate(_native.operator_names())}
_PHASES = {Phase.VALUE: "", Phase.TANGENT: "tangent of ", Phase.COTANGENT: "backward pass of "}


def describe(operation: "Operation", plan: Plan, avals: Sequence[Any]) -> str:
    """The call in words. Its hash is the signature that the ranks compare."""
    parts = [
        f"{label} {aval.dtype}{list(aval.shape)}".strip()
        for label, aval in zip(plan.labels, avals, strict=False)
    ]
    parts += [f"{name}={value}" for name, value in plan.options().items()]
    through = "" if plan.name == operation.name else f" by {operation.name}"
    return f"{_PHASES[plan.phase]}{plan.name}{through}({', '.join(parts)})"


def signature(what: str) -> int:
    return int.from_bytes(hashlib.blake2b(what.encode(), digest_size=8).digest(), signed=True)


def _integers(values: Sequence[int]) -> Any:
    return ir.DenseI64ArrayAttr.get(list(values))


def lower(operation: "Operation", ctx: Any, *operands: Any, plan: Plan) -> Sequence[Any]:
    what = describe(operation, plan, ctx.avals_in)
    header = [plan.comm._id, plan.comm._layout, signature(what), *operation.parameters(plan)]
    rule = jax.ffi.ffi_lowering(
        f"mpijax_{operation.name}",
        has_side_effect=True,
        operand_output_aliases={i: i for i in range(len(operands))} if operation.in_place else {},
        backend_config={
            "header": _integers(header),
            "operators": _integers([_OPERATOR_CODES[op] for op in plan.ops]),
            "what": ir.StringAttr.get(what),
            "site": ir.StringAttr.get(plan.site),
        },
    )
    with_token = ctx.replace(avals_in=[*ctx.avals_in, TOKEN], avals_out=[*ctx.avals_out, TOKEN])
    *results, token = rule(with_token, *operands, ctx.tokens_in.get(EFFECT))
    pass_token(ctx, token)
    return results
