"""Start-up: registers the handlers with XLA, and finds out where the ranks of the job are."""

import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path

import jax
import jaxlib

from .. import _native
from ..config import config
from . import mpi
from .mpi import MPI


@dataclass(frozen=True)
class Placement:
    node: int  # the lowest world rank that shares memory with this one
    host: str
    cores: int  # a bit for each core that the rank may run on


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


def _own_placement(world: MPI.Intracomm) -> Placement:
    node = MPI.Intracomm(world.Split_type(MPI.COMM_TYPE_SHARED, key=world.rank))
    first = node.bcast(world.rank)
    node.Free()
    return Placement(first, socket.gethostname(), sum(1 << c for c in os.sched_getaffinity(0)))


def _is_crowded(placements: list[Placement], host: str) -> bool:
    neighbours = [placement for placement in placements if placement.host == host]
    cores = 0
    for neighbour in neighbours:
        cores |= neighbour.cores
    return len(neighbours) > cores.bit_count()


def start() -> tuple[MPI.Intracomm, list[Placement]]:
    """Collective. Gives a private duplicate of the world, and the placement of each rank."""
    _check_jaxlib()
    mpi.bind()
    for name, handler in _native.cpu_targets().items():
        jax.ffi.register_ffi_target(name, handler, platform="cpu")

    world = MPI.COMM_WORLD.Dup()
    own = _own_placement(world)
    placements, settings = zip(*world.allgather((own, vars(config))), strict=True)
    config._agree(list(settings))
    _native.settings().crowded = _is_crowded(list(placements), own.host)
    return world, list(placements)
