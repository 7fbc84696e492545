"""Finds out where the ranks are."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, replace

from .. import _native
from . import cuda, mpi
from .mpi import MPI
from .settings import config


@dataclass(frozen=True)
class Placement:
    node: int  # the lowest world rank that shares memory with this one
    host: str
    cores: int  # a bit for each core that the rank may run on
    has_gpu: bool


def _join_node(world: MPI.Intracomm) -> Placement:
    node = MPI.Intracomm(world.Split_type(MPI.COMM_TYPE_SHARED, key=world.rank))
    neighbours = node.allgather(world.rank)
    _native.open_presence(mpi.handle(node), node.rank, neighbours)
    node.Free()
    return Placement(
        neighbours[0],
        socket.gethostname(),
        sum(1 << c for c in os.sched_getaffinity(0)),
        cuda.is_expected(),
    )


def _is_crowded(placements: list[Placement], host: str) -> bool:
    neighbours = [placement for placement in placements if placement.host == host]
    cores = 0
    for neighbour in neighbours:
        cores |= neighbour.cores
    return len(neighbours) > cores.bit_count()


def _simulate_nodes(placements: Sequence[Placement], labels: Sequence[int]) -> list[Placement]:
    """Divides the real nodes further, so that one machine can test several."""
    if len(labels) != len(placements):
        raise ValueError(
            f"mpijax: MPIJAX_NODES must have a number for each of {len(placements)} ranks"
        )
    pairs = [(placement.node, label) for placement, label in zip(placements, labels, strict=True)]
    return [replace(p, node=pairs.index(pair)) for p, pair in zip(placements, pairs, strict=True)]


def join_job() -> tuple[MPI.Intracomm, list[Placement]]:
    world = MPI.COMM_WORLD.Dup()
    world.Set_errhandler(MPI.ERRORS_RETURN)
    own = _join_node(world)
    placements, settings = zip(*world.allgather((own, vars(config))), strict=True)
    config._agree(list(settings))
    if len({placement.has_gpu for placement in placements}) > 1:  # only this route serves both
        config._store("gpu_transport", "staged")
    _native.settings().nccl_library = cuda.packaged_nccl()
    _native.settings().node = [placement.host for placement in placements].index(own.host)
    _native.settings().crowded = _is_crowded(list(placements), own.host)
    return world, _simulate_nodes(placements, config.nodes) if config.nodes else list(placements)
