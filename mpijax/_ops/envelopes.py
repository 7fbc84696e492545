"""Peers and tags, as the message handlers take them."""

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
    """The wildcards of a receive. MPI libraries number them differently, so these are no ints."""

    ANY_SOURCE = enum.auto()
    ANY_TAG = enum.auto()

    def __repr__(self) -> str:
        return self.name


ANY_SOURCE, ANY_TAG = Wildcard.ANY_SOURCE, Wildcard.ANY_TAG


class Status(NamedTuple):
    """Who sent a message, and with which tag. From nobody, ``source`` is ``MPI.PROC_NULL``."""

    source: Array
    tag: Array


def outgoing(dest: Any, tag: Any, comm: Comm) -> list[Any]:
    """The two controls for a peer and a tag. Those that are not traced are checked now."""
    return [_peer(dest, "dest", comm), _tag(tag, "tag")]


def incoming(source: Any, tag: Any, comm: Comm, tag_argument: str = "tag") -> list[Any]:
    return [
        _peer(0 if source is ANY_SOURCE else source, "source", comm),
        _tag(0 if tag is ANY_TAG else tag, tag_argument),
    ]


def known(controls: Sequence[Any]) -> tuple[int, ...]:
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
