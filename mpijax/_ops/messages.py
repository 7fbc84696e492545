"""The primitives for point-to-point messages, and for starting and completing requests.

``send`` and ``recv`` are both a ``sendrecv`` of which one half has no peer.
"""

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
    """The options of a point-to-point call.

    The leaves to send come first among the operands. They are followed by a stand-in (an empty
    array, see _arrays/placeholders.py) for each leaf to receive.

    Attributes:
        num_sent: The number of leaves to send.
        any_source: Whether the receive matches any source.
        any_tag: Whether the receive matches any tag.
        controls: The values of the peers and tags if all are known while tracing, and otherwise ().
            On a GPU this saves the handler from waiting for the stream to read the operands.
    """

    num_sent: int = 0
    any_source: bool = False
    any_tag: bool = False
    controls: tuple[int, ...] = ()

    def attributes(self, plan: Plan) -> dict[str, Any]:
        return {"phase": plan.phase, **dataclasses.asdict(self)}

    def select(self, leaves: Sequence[int]) -> Self:
        return dataclasses.replace(self, num_sent=sum(i < self.num_sent for i in leaves))


@dataclasses.dataclass(frozen=True)
class StartedReduction(Reduction):
    """The options of ``iallreduce``, whose leaves have no results until the request completes."""

    num_sent: int = 0


def _is_expected(plan: Plan[Message], leaf: int) -> bool:
    """Returns whether the leaf with this index is a stand-in for a leaf to receive."""
    return leaf >= plan.options.num_sent


def _use(plan: Plan) -> CallEffect:
    """Returns the effect that marks a program as containing this point-to-point call."""
    return CallEffect(plan.mpi_comm._id, plan.name, plan.site, is_message=True)


def _transpose(plan: Plan[Message], cotangents: Arrays, forward: Forward) -> Arrays:
    """Sends the cotangents back to the source, and receives cotangents from the destination."""
    (avals, controls, anchor), num_sent = forward, plan.options.num_sent
    sent, stand_ins = avals[:num_sent], avals[num_sent:]
    expected = tie([jnp.zeros((0, *aval.shape), aval.dtype) for aval in sent], anchor)
    labels = plan.labels[num_sent:] + plan.labels[:num_sent]
    known = plan.options.controls
    back = plan.replace(labels=labels).but(num_sent=len(cotangents), controls=known[2:] + known[:2])
    # The controls are (dest, tag, source, tag), so swapping their halves reverses the direction.
    # The last two results are the status, which is not needed.
    *arrived, _, _ = sendrecv.bind(back, [*cotangents, *expected, *controls[2:], *controls[:2]])
    return [*arrived, *(jnp.zeros(aval.shape, aval.dtype) for aval in stand_ins)]


def _why_not_differentiable(plan: Plan[Message]) -> str | None:
    if plan.options.any_source or plan.options.any_tag:
        return "its derivative could meet another message; name the source and the tag"
    return None


sendrecv: Operation = Operation(
    "sendrecv",
    shape=lambda plan, shape: shape_behind(shape),
    transpose=_transpose,
    why_not_differentiable=_why_not_differentiable,
    stands_in=_is_expected,
    use=_use,
    num_controls=4,
    reports=lambda plan: [jax.core.ShapedArray((), np.int32)] * 2,
    batch_together=True,
)


def _start_operation(name: str, num_controls: int) -> Operation:
    """Returns a primitive that starts a request. Its last result is the request's handle."""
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


def _completion_operation(name: str) -> Operation:
    """Returns a primitive that waits for a request or tests it.

    The leaves of the primitive are the request's handle, and then a stand-in for each result.
    """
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


isend, irecv, iallreduce = (
    _start_operation("isend", 2),
    _start_operation("irecv", 2),
    _start_operation("iallreduce", 0),
)
wait, test = _completion_operation("wait"), _completion_operation("test")
