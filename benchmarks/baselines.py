"""The baselines for an allreduce: mpi4jax, Gloo, mpi4py, and the hardware's lower bound."""

import ctypes
import functools
import mmap
import os
import socket
import subprocess
import tempfile
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from mpi4py import MPI
from timing import WORLD, Runner

os.environ.setdefault("MPI4JAX_NO_WARN_JAX_VERSION", "1")
try:
    import mpi4jax
except ImportError:
    mpi4jax = None

ONE_HOST = len(set(WORLD.allgather(socket.gethostname()))) == 1

# Two ranks take turns to increment a counter in shared memory.
_PING_PONG = """
void play(long* line, long rank, long* turn, long rounds) {
  for (long end = *turn + 2 * rounds; *turn < end; *turn += 2) {
    while (__atomic_load_n(line, __ATOMIC_ACQUIRE) != *turn + rank) {}
    __atomic_store_n(line, *turn + rank + 1, __ATOMIC_RELEASE);
  }
}
"""


def start_gloo() -> None:
    """Starts ``jax.distributed`` on the ranks. Call this before any JAX computation."""
    host = "127.0.0.1" if ONE_HOST else socket.gethostname()
    with socket.create_server((host, 0)) as free:
        address = WORLD.bcast(f"{host}:{free.getsockname()[1]}")
    jax.distributed.initialize(
        address,
        WORLD.size,
        WORLD.rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )


def _gloo(x: np.ndarray) -> Runner:
    mesh, split = Mesh(jax.devices(), "i"), PartitionSpec("i")

    def body(_: Any, x: Any) -> Any:
        return jax.lax.psum(x, "i") * (1 / WORLD.size)

    loop = jax.shard_map(
        lambda x, repeats: jax.lax.fori_loop(0, repeats, body, x),
        mesh=mesh,
        in_specs=(split, PartitionSpec()),
        out_specs=split,
        check_vma=False,
    )
    program = jax.jit(loop, donate_argnums=0)
    held = [jax.make_array_from_process_local_data(NamedSharding(mesh, split), x.copy())]

    def run(repeats: int) -> None:
        held[0] = program(held[0], np.int32(repeats)).block_until_ready()

    return run


def _mpi4py(x: np.ndarray) -> Runner:
    def run(repeats: int) -> None:
        for _ in range(repeats):
            WORLD.Allreduce(MPI.IN_PLACE, x)
            np.multiply(x, 1 / WORLD.size, out=x)

    return run


def _memcpy(x: np.ndarray) -> Runner:
    # Both buffers start on a page boundary, because some processors copy slowly between addresses
    # that are nearly a page apart.
    source, target = (memoryview(mmap.mmap(-1, x.nbytes, flags=mmap.MAP_PRIVATE)) for _ in range(2))
    source[:] = x.tobytes()

    def run(repeats: int) -> None:
        for _ in range(repeats):
            target[:] = source

    return run


@functools.cache
def _round_trip() -> Runner:
    """Returns a runner that passes a cache line from rank 0 to rank 1 and back."""
    with tempfile.TemporaryDirectory() as own:
        folder = WORLD.bcast(own)
        if WORLD.rank == 0:
            command = ["c++", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", f"{folder}/play.so"]
            subprocess.run(command, input=_PING_PONG, text=True, check=True)
            with open(f"{folder}/line", "wb") as file:
                file.write(bytes(64))
        WORLD.Barrier()
        play = ctypes.CDLL(f"{folder}/play.so").play
        with open(f"{folder}/line", "r+b") as file:
            line = ctypes.c_long.from_buffer(mmap.mmap(file.fileno(), 0))
        WORLD.Barrier()
    turn, long = ctypes.c_long(0), ctypes.c_long
    return lambda rounds: play(
        ctypes.byref(line), long(WORLD.rank), ctypes.byref(turn), long(rounds)
    )


def allreduce_runners(x: np.ndarray) -> dict[str, Runner]:
    """Returns the baselines for an allreduce of ``x``, other than mpi4jax.

    The "floor" is a lower bound: a cache line's round trip up to 1 KiB, and one memcpy above that.
    """
    runners = {"Gloo": _gloo(x)} if jax.process_count() > 1 else {}
    runners["mpi4py"] = _mpi4py(x.copy())
    if x.nbytes > 2**10:
        runners["floor"] = _memcpy(x)
    elif ONE_HOST and WORLD.size == 2:
        runners["floor"] = _round_trip()
    return runners
