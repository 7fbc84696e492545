"""The public import path of communicators, which ``_runtime/communicator.py`` implements."""

from ._runtime.communicator import (
    Comm,
    CommLike,
    _world,  # noqa: F401 (pickles of the world communicator refer to mpijax.comm._world)
    local_rank,
    rank,
    ranks_on_host,
    resolve,
    size,
    synchronize,
    world,
)

__all__ = [
    "Comm",
    "CommLike",
    "local_rank",
    "rank",
    "ranks_on_host",
    "resolve",
    "size",
    "synchronize",
    "world",
]
