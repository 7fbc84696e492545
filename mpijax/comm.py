"""Communicators."""

from ._runtime.communicator import (
    Comm,
    CommLike,
    _world,  # noqa: F401 (a pickled world is looked up here)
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
