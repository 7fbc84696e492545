"""Point-to-point calls, and the starts and ends of requests."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays.placeholders import shape_behind
from .._jax.private import CallEffect
from .._primitive.anchors import tie
from .._primitive.operation import Arrays, Forward, Operation
from .._primitive.plan import Options, Plan
from .reduce import Reduction


@dataclasses.dataclass(frozen=True)
class Message(Options):
    """The leaves that are sent come first, and then stand-ins for those that are expected."""

    num_sent: int = 0
    any_source: bool = False
    any_tag: bool = False
    controls: tuple[int, ...] = ()  # their values, if all are known while tracing

    def attributes(self, plan: Plan) -> dict[str, Any]:
        return {"phase": plan.phase, **dataclasses.asdict(self)}

    def select(self, leaves: Sequence[int]) -> Self:
        return dataclasses.replace(self, num_sent=sum(i < self.num_sent for i in leaves))


@dataclasses.dataclass(frozen=True)
class StartedReduction(Reduction):
    num_sent: int = 0


def _is_expected(plan: Plan[Message], leaf: int) -> bool:
    return leaf >= plan.options.num_sent


def _use(plan: Plan) -> CallEffect:
    return CallEffect(plan.comm._id, plan.name, plan.site, is_message=True)


def _transpose(plan: Plan[Message], cotangents: Arrays, forward: Forward) -> Arrays:
    (avals, controls, anchor), num_sent = forward, plan.options.num_sent
    sent, stand_ins = avals[:num_sent], avals[num_sent:]
    expected = tie([jnp.zeros((0, *aval.shape), aval.dtype) for aval in sent], anchor)
    labels = plan.labels[num_sent:] + plan.labels[:num_sent]
    known = plan.options.controls
    back = plan.replace(labels=labels).but(num_sent=len(cotangents), controls=known[2:] + known[:2])
    *arrived, _, _ = sendrecv.bind(back, [*cotangents, *expected, *controls[2:], *controls[:2]])
    return [*arrived, *(jnp.zeros(aval.shape, aval.dtype) for aval in stand_ins)]


def _wildcard_refusal(plan: Plan[Message]) -> str | None:
    if plan.options.any_source or plan.options.any_tag:
        return "its derivative could meet another message; name the source and the tag"
    return None


sendrecv: Operation = Operation(
    "sendrecv",
    shape=lambda plan, shape: shape_behind(shape),
    transpose=_transpose,
    why_not_differentiable=_wildcard_refusal,
    stands_in=_is_expected,
    use=_use,
    num_controls=4,
    reports=lambda plan: [jax.core.ShapedArray((), np.int32)] * 2,
    batch_together=True,
)


def _starter(name: str, num_controls: int) -> Operation:
    return Operation(
        name,
        shape=lambda plan, shape: shape,
        why_not_differentiable=lambda plan: f"it is a request; use the blocking mpijax.{name[1:]}",
        stands_in=lambda plan, i: name == "irecv",
        use=_use if num_controls else Operation.use,
        num_controls=num_controls,
        reports=lambda plan: [jax.core.ShapedArray((2,), np.int32)],
        batch_together=True,
    )


def _finisher(name: str) -> Operation:
    """Its leaves are the handle, and stand-ins for the results."""
    return Operation(
        name,
        shape=lambda plan, shape: shape_behind(shape),
        stands_in=_is_expected,
        use=lambda plan: CallEffect(),
        why_not_differentiable=lambda plan: (
            "use the blocking mpijax.send, recv or allreduce in place of a request"
        ),
        batch_together=True,
    )


isend, irecv, iallreduce = _starter("isend", 2), _starter("irecv", 2), _starter("iallreduce", 0)
wait, test = _finisher("wait"), _finisher("test")
