"""Lowers an operation to an XLA custom call. csrc/handlers/ reads the attributes written here."""

from collections.abc import Sequence
from typing import Any, Protocol

import jax
from jax.extend.mlir import ir

from .._arrays.placeholders import shape_behind
from .._jax.private import TOKEN
from .._platform.hashing import stable_hash
from .plan import Phase, Plan

_PHASES = {Phase.VALUE: "", Phase.TANGENT: "tangent of ", Phase.COTANGENT: "backward pass of "}


class Target(Protocol):
    """The fields of ``Operation`` that lowering reads. Importing that class would be a cycle."""

    name: str
    by_rows: bool
    shape: Any
    stands_in: Any


def describe(operation: Target, plan: Plan, avals: Sequence[Any]) -> str:
    """Returns a description of the call, such as "allreduce(float32[3], op=sum)".

    Error messages quote the description, and the ranks compare its hash. So it leaves out the axes
    whose lengths may differ between ranks.
    """
    parts, own_axes = [], operation.by_rows + plan.options.own_axes
    for i, (label, aval) in enumerate(zip(plan.labels, avals, strict=False)):
        shape = shape_behind(aval.shape) if operation.stands_in(plan, i) else aval.shape[own_axes:]
        parts.append(f"{label} {aval.dtype}{list(shape)}".strip())
    if operation.by_rows:
        parts = [f"rows of {', '.join(parts)}"]
    parts += plan.shared()
    # If a public function is carried out by an operation of another name, mention both names.
    plain = plan.name in (operation.name, f"{operation.name}v", "send", "recv")
    through = "" if plain else f" by {operation.name}"
    return f"{_PHASES[plan.phase]}{plan.name}{through}({', '.join(parts)})"


def _integers(values: Sequence[int]) -> Any:
    return ir.DenseI64ArrayAttr.get([int(value) for value in values])


def _attribute(value: int | str | Sequence[int]) -> Any:
    if isinstance(value, str):
        return ir.StringAttr.get(value)
    if isinstance(value, int):
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), int(value))
    return _integers(value)


def _aliases(avals: Sequence[Any]) -> dict[int, int]:
    """Returns the operands that share their memory with their results, as XLA's aliases.

    If an aliased operand is still needed after the call, XLA adds a copy that takes a millisecond
    to compile. So in a call with many leaves, the small leaves are not aliased, and the handler
    copies them instead.
    """
    few = len(avals) <= 128
    return {i: i for i, aval in enumerate(avals) if few or aval.size * aval.dtype.itemsize > 4096}


def _location_named(name: str) -> Any:
    """Returns an MLIR location that makes ``jax.profiler`` show the call under this name.

    XLA names an instruction after its location, which has two levels: the type of the operation,
    and within it the name. JAX adds the name scopes and the source line around these levels.
    """
    return ir.Location.name(f"{name}:", childLoc=ir.Location.name(name))


def lower(
    operation: Target, ctx: Any, operands: Sequence[Any], token: Any, plan: Plan
) -> tuple[Sequence[Any], Any]:
    """Emits the custom call ``mpijax_<name>``, and returns its results and its output token."""
    what = describe(operation, plan, ctx.avals_in)
    header = [plan.mpi_comm._id, plan.mpi_comm._layout, stable_hash(what)]
    options = plan.options.attributes(plan)
    operators = options.pop("operators", ())
    rule = jax.ffi.ffi_lowering(
        f"mpijax_{operation.name}",
        has_side_effect=True,
        operand_output_aliases={} if operation.shape else _aliases(ctx.avals_in),
        backend_config={
            "header": _integers(header),
            "operators": _integers(operators),
            "options": ir.DictAttr.get({name: _attribute(v) for name, v in options.items() if v}),
            "what": ir.StringAttr.get(what),
            "site": ir.StringAttr.get(plan.site),
            "function": ir.StringAttr.get(plan.function),
        },
    )
    with_token = ctx.replace(avals_in=[*ctx.avals_in, TOKEN], avals_out=[*ctx.avals_out, TOKEN])
    with _location_named(plan.function):
        *results, token = rule(with_token, *operands, token)
    return results, token
