"""Point-to-point calls. A pytree travels as one message."""

from typing import Any

import jax.numpy as jnp

from ._core import blanks, checks, envelopes, operations
from ._core.dispatch import public
from ._core.envelopes import ANY_SOURCE, ANY_TAG, Status
from ._core.leaves import Leaves, PyTree, as_arrays
from ._core.plan import Plan
from ._core.primitive import Arrays, Forward, Operation, plan_for, tie
from .comm import CommLike, resolve


def _transpose(plan: Plan, cotangents: Arrays, forward: Forward) -> Arrays:
    avals, controls, anchor = forward
    sent, stand_ins = avals[: plan.num_sent], avals[plan.num_sent :]
    expected = tie([jnp.zeros((*aval.shape, 0), aval.dtype) for aval in sent], anchor)
    labels = plan.labels[plan.num_sent :] + plan.labels[: plan.num_sent]
    back = plan.replace(labels=labels, num_sent=len(cotangents))
    *arrived, _, _ = _sendrecv.bind(back, [*cotangents, *expected, *controls[2:], *controls[:2]])
    return [*arrived, *(jnp.zeros(aval.shape, aval.dtype) for aval in stand_ins)]


def _wildcard_refusal(plan: Plan) -> str | None:
    if plan.any_source or plan.any_tag:
        return "its derivative could meet another message; name the source and the tag"
    return None


_sendrecv: Operation = Operation(
    "sendrecv",
    shape=lambda plan, shape: shape[:-1],
    transpose=_transpose,
    refusal=_wildcard_refusal,
    parameters=envelopes.parameters,
    num_controls=4,
    reports=lambda plan: envelopes.STATUS,
    batch_together=True,
)


@public("name", "any_source", "any_tag", "return_status")
def _exchange(
    name: str,
    x: PyTree,
    like: PyTree,
    controls: Arrays,
    any_source: bool,
    any_tag: bool,
    return_status: bool,
    *,
    comm: CommLike,
) -> Any:
    sent, expected = Leaves(as_arrays(x)), Leaves(blanks.thaw(like, "like"))
    plan = plan_for(name, comm, labels=sent.labels + expected.labels, num_sent=len(sent.arrays))
    operands = [*sent.arrays, *map(blanks.stand_in, expected.arrays), *controls]
    *arrived, source, tag = _sendrecv.bind(
        plan.replace(any_source=any_source, any_tag=any_tag), operands
    )
    result = expected.form.rebuild(arrived)
    return (result, Status(source, tag)) if return_status else result


def send(x: PyTree, dest: Any, *, tag: Any = 0, comm: CommLike = None) -> None:
    """Sends ``x`` to rank ``dest``. It may wait until that rank receives it.

    ``dest`` and ``tag`` may be traced. A ``dest`` of None or ``MPI.PROC_NULL`` is nobody.
    """
    comm = resolve(comm)
    controls = envelopes.outgoing(dest, tag, comm) + envelopes.incoming(None, 0, comm)
    _exchange("send", x, None, controls, False, False, False, comm=comm)


def recv(
    like: PyTree,
    source: Any = ANY_SOURCE,
    *,
    tag: Any = 0,
    return_status: bool = False,
    comm: CommLike = None,
) -> Any:
    """Receives a message with the shapes and dtypes of ``like``, whose values are not used.

    From nobody it gives zeros. With ``return_status`` it gives ``(x, Status(source, tag))``. To
    differentiate it, name the source and the tag, and make ``like`` depend on the input.
    """
    comm = resolve(comm)
    controls = envelopes.outgoing(None, 0, comm) + envelopes.incoming(source, tag, comm)
    wildcards = source is ANY_SOURCE, tag is ANY_TAG
    return _exchange(
        "recv", None, blanks.freeze(like), controls, *wildcards, return_status, comm=comm
    )


def sendrecv(
    x: PyTree,
    *,
    dest: Any,
    source: Any,
    like: PyTree = None,
    tag: Any = 0,
    recv_tag: Any = None,
    return_status: bool = False,
    comm: CommLike = None,
) -> Any:
    """A ``send`` and a ``recv`` at once, which cannot deadlock at any size.

    ``like`` defaults to ``x``, and ``recv_tag`` to ``tag``.
    """
    comm, recv_tag = resolve(comm), tag if recv_tag is None else recv_tag
    controls = envelopes.outgoing(dest, tag, comm) + envelopes.incoming(
        source, recv_tag, comm, "recv_tag"
    )
    like = x if like is None else blanks.freeze(like)
    wildcards = source is ANY_SOURCE, recv_tag is ANY_TAG
    return _exchange("sendrecv", x, like, controls, *wildcards, return_status, comm=comm)


@public("offset", "periodic")
def shift(x: PyTree, offset: int = 1, *, periodic: bool = True, comm: CommLike = None) -> PyTree:
    """Collective. Gives rank r the ``x`` of rank ``r - offset``, or zeros past an open end.

    ``shift(1 | 2 | 3)`` is ``3 | 1 | 2``, and with ``periodic=False`` it is ``0 | 1 | 2``.
    """
    plan = plan_for("shift", comm, offset=checks.integer(offset, "offset"), periodic=bool(periodic))
    return operations.shift(plan, as_arrays(x))
