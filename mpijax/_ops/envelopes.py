"""Validates the envelope of a message (its peer and its tag), and converts it to operands.

The message handlers take peers and tags as control operands, so both may be traced values.
"""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from .. import _native
from .._arrays.leaves import as_control
from .._platform import checks
from .._platform.mpi import MPI
from .._runtime.communicator import Comm


class Wildcard(enum.Enum):
    """The values that let a receive match any source or any tag.

    The wildcards are not integers, because MPI libraries use different numbers for them.
    """

    ANY_SOURCE = enum.auto()
    ANY_TAG = enum.auto()

    def __repr__(self) -> str:
        return self.name


ANY_SOURCE, ANY_TAG = Wildcard.ANY_SOURCE, Wildcard.ANY_TAG


class Status(NamedTuple):
    """The sender and the tag of a received message.

    A receive returns a status if it is called with ``return_status=True``. The status is useful
    after a receive from ``ANY_SOURCE`` or with ``ANY_TAG``.

    Attributes:
        source: The rank that sent the message, as an int32 scalar. It is ``MPI.PROC_NULL`` after a
            receive whose ``source`` was None.
        tag: The tag of the message, as an int32 scalar.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> _, status = mpijax.sendrecv(
        ...     1.0, dest=1 - mpijax.rank(), source=mpijax.ANY_SOURCE, return_status=True
        ... )
        >>> int(status.source), int(status.tag)
        (1, 0)
    """

    source: Array
    tag: Array


Status.__module__ = "mpijax"  # Pickles then name the public path.


def outgoing(dest: Any, tag: Any, comm: Comm) -> list[Any]:
    """Returns the control operands ``[dest, tag]`` of a send.

    Python integers are range-checked here. The handler checks JAX arrays when the call runs.
    """
    return [_peer(dest, "dest", comm), _tag(tag, "tag")]


def incoming(source: Any, tag: Any, comm: Comm, tag_argument: str = "tag") -> list[Any]:
    """Returns the control operands ``[source, tag]`` of a receive.

    A wildcard becomes 0 here, because the handler learns of wildcards from the call's options.
    """
    return [
        _peer(0 if source is ANY_SOURCE else source, "source", comm),
        _tag(0 if tag is ANY_TAG else tag, tag_argument),
    ]


def known(controls: Sequence[Any]) -> tuple[int, ...]:
    """Returns the values of the control operands if all are known while tracing, or else ()."""
    return () if any(isinstance(c, Array) for c in controls) else tuple(map(int, controls))


def _peer(peer: Any, argument: str, comm: Comm) -> Any:
    if isinstance(peer, Array):
        return as_control(peer, argument, ())
    if peer is None or checks.integer(peer, argument) == MPI.PROC_NULL:
        return np.int32(MPI.PROC_NULL)
    return np.int32(checks.member(peer, argument, comm.size))


def _tag(tag: Any, argument: str) -> Any:
    if isinstance(tag, Array):
        return as_control(tag, argument, ())
    return np.int32(checks.within(tag, argument, 0, _native.user_tags()))
