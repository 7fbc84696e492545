"""Finds out where the ranks are, and agrees on their settings."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, replace

from .. import _native
from . import cuda, mpi, settings
from .cpu_quota import Quota, quotas
from .mpi import MPI
from .settings import config


@dataclass(frozen=True)
class Placement:
    node: int  # the lowest world rank that shares memory with this one
    host: str
    cores: int  # a bit for each core that the rank may run on
    quotas: tuple[Quota, ...]
    gpus: str  # which ones it sees, or nothing if JAX is not going to use any
    has_nccl: bool


def _join_node(world: "MPI.Intracomm") -> tuple[Placement, bool]:
    """Also gives whether this rank can see, without asking, how all the others are doing."""
    node = MPI.Intracomm(world.Split_type(MPI.COMM_TYPE_SHARED, key=world.rank))
    neighbours = node.allgather(world.rank)
    sees_neighbours = _native.open_status_table(mpi.handle(node), node.rank, neighbours)
    node.Free()
    cores = sum(1 << core for core in os.sched_getaffinity(0))
    gpus = cuda.visible_gpus() if cuda.is_expected() else ""
    _native.settings().nccl_library = cuda.packaged_nccl()
    has_nccl = bool(gpus) and _native.has_nccl()
    own = Placement(neighbours[0], socket.gethostname(), cores, tuple(quotas()), gpus, has_nccl)
    return own, sees_neighbours and len(neighbours) == world.size


def is_oversubscribed(own: Placement, placements: Sequence[Placement]) -> bool:
    """Whether more ranks share this rank's cores, or its CPU quota, than can run at once."""
    neighbours = [placement for placement in placements if placement.host == own.host]
    cores = 0
    for neighbour in neighbours:
        cores |= neighbour.cores
    return len(neighbours) > cores.bit_count() or any(
        sum(quota in neighbour.quotas for neighbour in neighbours) > max(quota.cores, 1)
        for quota in own.quotas
    )


def _simulate_nodes(placements: Sequence[Placement], labels: Sequence[int]) -> list[Placement]:
    """Divides the real nodes further, so that one machine can test several."""
    if len(labels) != len(placements):
        raise ValueError(
            f"mpijax: MPIJAX_NODES must have a number for each of {len(placements)} ranks"
        )
    pairs = [(placement.node, label) for placement, label in zip(placements, labels, strict=True)]
    return [replace(p, node=pairs.index(pair)) for p, pair in zip(placements, pairs, strict=True)]


def _raise_faults(faults: Sequence[list[str]], own_rank: int) -> None:
    for rank in (own_rank, *range(len(faults))):
        if faults[rank]:
            raise ValueError(faults[rank][0] + ("" if rank == own_rank else f" (on rank {rank})"))


def join_job(parent: "MPI.Intracomm") -> tuple["MPI.Intracomm", "MPI.Intracomm", list[Placement]]:
    """Collective. Gives two private duplicates of ``parent``, and the placement of each rank."""
    world = parent.Dup()
    world.Set_errhandler(MPI.ERRORS_RETURN)
    own, sees_everyone = _join_node(world)
    _native.join_shutdown(mpi.handle(side := world.Dup()), sees_everyone)
    has_threads = MPI.Query_thread() == MPI.THREAD_MULTIPLE
    everyones = world.allgather((own, vars(config), settings.faults, has_threads))
    placements, values, faults, threaded = zip(*everyones, strict=True)
    if all(threaded) and not sees_everyone:
        _native.open_remote_status(mpi.handle(side))
    _raise_faults(faults, world.rank)
    config._agree(list(values))
    if len({bool(placement.gpus) for placement in placements}) > 1:  # only this route serves both
        config._store("gpu_transport", "staged")
    cuda.job.has_gpus, cuda.job.has_nccl = bool(own.gpus), all(p.has_nccl for p in placements)
    _native.settings().node = [placement.host for placement in placements].index(own.host)
    _native.settings().oversubscribed = is_oversubscribed(own, placements)
    return (
        world,
        side,
        _simulate_nodes(placements, config.nodes) if config.nodes else list(placements),
    )
