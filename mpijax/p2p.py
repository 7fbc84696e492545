"""Point-to-point calls. A pytree travels as one message."""

from typing import Any

from ._arrays import placeholders
from ._arrays.leaves import Leaves, PyTree, as_arrays
from ._ops import envelopes, messages, move
from ._ops.envelopes import ANY_SOURCE, ANY_TAG, Status
from ._platform import checks
from ._primitive.eager import public
from ._primitive.operation import Arrays, plan_for
from .comm import CommLike, resolve


@public("name", "any_source", "any_tag", "return_status", is_collective=False)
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
    sent, expected = Leaves(as_arrays(x)), Leaves(placeholders.thaw(like, "like"))
    options = messages.Message(len(sent.arrays), any_source, any_tag, envelopes.known(controls))
    plan = plan_for(name, comm, options, labels=sent.labels + expected.labels)
    operands = [*sent.arrays, *map(placeholders.stand_in, expected.arrays), *controls]
    *arrived, source, tag = messages.sendrecv.bind(plan, operands)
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
        "recv", None, placeholders.freeze(like), controls, *wildcards, return_status, comm=comm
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
    like = x if like is None else placeholders.freeze(like)
    wildcards = source is ANY_SOURCE, recv_tag is ANY_TAG
    return _exchange("sendrecv", x, like, controls, *wildcards, return_status, comm=comm)


@public("offset", "periodic")
def shift(x: PyTree, offset: int = 1, *, periodic: bool = True, comm: CommLike = None) -> PyTree:
    """Collective. Gives rank r the ``x`` of rank ``r - offset``, or zeros past an open end.

    ``shift(1 | 2 | 3)`` is ``3 | 1 | 2``, and with ``periodic=False`` it is ``0 | 1 | 2``. After a
    communicator's first shift, a rank waits for its two partners only.
    """
    plan = plan_for("shift", comm, move.Shift(checks.integer(offset, "offset"), bool(periodic)))
    return move.shift(plan, as_arrays(x))
