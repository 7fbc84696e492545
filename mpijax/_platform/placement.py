"""The collective part of start-up: finds out where each rank runs, and agrees on the settings."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass, replace

from .. import _native
from . import blas, cuda, mpi, settings, system
from .cpu_quota import Quota
from .mpi import MPI
from .settings import config


@dataclass(frozen=True)
class Placement:
    """Where one rank runs, and which resources it may use.

    Attributes:
        node: The lowest world rank that shares memory with this rank, which identifies the node.
        host: The host name.
        cores: A bit mask of the cores that the rank may run on.
        quotas: The cgroup limits on the rank's CPU time.
        gpus: The result of ``cuda.visible_gpus()``, or "" if JAX is not going to use a GPU.
        has_nccl: Whether the rank has a GPU and NCCL is installed. NCCL is not loaded yet.
    """

    node: int
    host: str
    cores: int
    quotas: tuple[Quota, ...]
    gpus: str
    has_nccl: bool


def _join_node(world: "MPI.Intracomm") -> tuple[Placement, bool]:
    """Opens the status table, in which the ranks of a node publish their state in shared memory.

    Returns:
        This rank's placement, and whether the table covers all ranks of the job.
    """
    node = MPI.Intracomm(world.Split_type(MPI.COMM_TYPE_SHARED, key=world.rank))
    local_ranks = node.allgather(world.rank)
    sees_local_ranks = _native.open_status_table(mpi.handle(node), node.rank, local_ranks)
    node.Free()
    cores = sum(1 << core for core in system.allowed_cores())
    quotas = system.cpu_quotas()
    gpus = cuda.visible_gpus() if cuda.is_expected() else ""
    _native.settings().nccl_library = cuda.packaged_nccl()
    has_nccl = bool(gpus) and _native.nccl_is_installed()
    own = Placement(local_ranks[0], socket.gethostname(), cores, quotas, gpus, has_nccl)
    return own, sees_local_ranks and len(local_ranks) == world.size


def is_oversubscribed(own: Placement, placements: Sequence[Placement]) -> bool:
    """Returns whether more ranks share this rank's cores or CPU quota than can run at once."""
    on_host = [placement for placement in placements if placement.host == own.host]
    cores = 0
    for placement in on_host:
        cores |= placement.cores
    return len(on_host) > cores.bit_count() or any(
        sum(quota in placement.quotas for placement in on_host) > max(quota.cores, 1)
        for quota in own.quotas
    )


def share_of_cores(own: Placement, placements: Sequence[Placement]) -> int:
    """Returns how many cores this rank can keep busy, if ranks share cores and quotas equally."""
    on_host = [placement for placement in placements if placement.host == own.host]
    shares = [own.cores.bit_count() / sum(bool(p.cores & own.cores) for p in on_host)]
    shares += [quota.cores / sum(quota in p.quotas for p in on_host) for quota in own.quotas]
    return max(int(min(shares)), 1)


def _simulate_nodes(placements: Sequence[Placement], labels: Sequence[int]) -> list[Placement]:
    """Subdivides the real nodes by ``labels``, so that tests can run several nodes on a machine."""
    if len(labels) != len(placements):
        raise ValueError(
            f"mpijax: MPIJAX_NODES must have a number for each of {len(placements)} ranks"
        )
    pairs = [(placement.node, label) for placement, label in zip(placements, labels, strict=True)]
    return [replace(p, node=pairs.index(pair)) for p, pair in zip(placements, pairs, strict=True)]


def _raise_setting_errors(errors: Sequence[list[str]], own_rank: int) -> None:
    """Raises if any rank has an invalid ``MPIJAX_*`` variable, preferring this rank's error."""
    for rank in (own_rank, *range(len(errors))):
        if errors[rank]:
            raise ValueError(errors[rank][0] + ("" if rank == own_rank else f" (on rank {rank})"))


def join_job(parent: "MPI.Intracomm") -> tuple["MPI.Intracomm", "MPI.Intracomm", list[Placement]]:
    """Exchanges the ranks' placements and settings. This function is collective over ``parent``.

    Returns:
        Two private duplicates of ``parent``, and the placement of each rank. The first duplicate
        becomes ``mpijax.world()``. The second is the side channel, which carries the traffic that
        must still work after a failure: status queries, recovery and shutdown.
    """
    world = parent.Dup()
    world.Set_errhandler(MPI.ERRORS_RETURN)
    own, all_ranks_are_local = _join_node(world)
    _native.join_shutdown(mpi.handle(side := world.Dup()), all_ranks_are_local)
    has_threads = MPI.Query_thread() == MPI.THREAD_MULTIPLE
    gathered = world.allgather((own, vars(config), settings.environment_errors, has_threads))
    placements, values, errors, threaded = zip(*gathered, strict=True)
    # Ranks outside the status table are asked for their state by messages. A background thread
    # answers the messages, which needs MPI_THREAD_MULTIPLE on all ranks.
    if all(threaded) and not all_ranks_are_local:
        _native.open_remote_status(mpi.handle(side))
    _raise_setting_errors(errors, world.rank)
    config._agree(list(values))
    # If only some ranks have a GPU, stage through host memory. No other GPU transport can
    # communicate with a rank that runs on the CPU.
    if len({bool(placement.gpus) for placement in placements}) > 1:
        config._store("gpu_transport", "staged")
    cuda.job.has_gpus, cuda.job.has_nccl = bool(own.gpus), all(p.has_nccl for p in placements)
    cuda.job.any_rank_has_gpus = any(placement.gpus for placement in placements)
    blas.share.cores = share_of_cores(own, placements)
    _native.settings().node = [placement.host for placement in placements].index(own.host)
    _native.settings().oversubscribed = is_oversubscribed(own, placements)
    return (
        world,
        side,
        _simulate_nodes(placements, config.nodes) if config.nodes else list(placements),
    )
