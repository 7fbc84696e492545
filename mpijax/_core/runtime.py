"""Start-up: checks the environment, registers the handlers, and finds out where the ranks are."""

import atexit
import os
import re
import signal
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import jax
import jaxlib

from .. import _native
from ..config import config
from . import cuda, exits, mpi, sites
from .mpi import MPI

T = TypeVar("T")


@dataclass(frozen=True)
class Placement:
    node: int  # the lowest world rank that shares memory with this one
    host: str
    cores: int  # a bit for each core that the rank may run on
    has_gpu: bool


def watched(what: str, blocking: Callable[[], T]) -> T:
    """Runs a blocking mpi4py call under the watchdog."""
    results = []
    _native.watch(what, sites.caller(), lambda: results.append(blocking()))
    return results[0]


def _check_jaxlib() -> None:
    """A handler that is too new for jaxlib would take the whole CPU back end down."""
    header = Path(jaxlib.__file__).parent / "include/xla/ffi/api/c_api.h"
    if not header.exists():
        return
    found = re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header.read_text())
    if tuple(map(int, found)) < _native.ffi_version():
        raise ImportError(
            f"mpijax was built for XLA's FFI {'.'.join(map(str, _native.ffi_version()))}, but "
            f"jaxlib {jaxlib.__version__} has only {'.'.join(found)}. Upgrade jax and jaxlib, or "
            "rebuild mpijax against this jaxlib."
        )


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


def _join_job() -> tuple[MPI.Intracomm, list[Placement]]:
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


def start() -> tuple[MPI.Intracomm, list[Placement]]:
    """Collective. Gives a private duplicate of the world, and the placement of each rank."""
    mpi.check_environment()
    mpi.bind()
    exits.install()
    atexit.register(exits.abort_if_failed)
    _check_jaxlib()
    for platform in ("cpu", "CUDA"):  # JAX keeps the second set until a CUDA plugin loads
        for name, handler in _native.targets(cuda=platform == "CUDA").items():
            jax.ffi.register_ffi_target(name, handler, platform=platform)
    # A program that handles Ctrl-C itself may want to go on communicating.
    _native.start_watchdog(
        MPI.COMM_WORLD.rank, signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    return watched("import mpijax", _join_job)
