"""Reports on the installation and checks it across ranks: ``mpiexec -n 2 python -m mpijax``.

Rank 0 prints the versions, the placement of the ranks and the transport, the outcome of a few test
calls, their timings, and warnings about the setup.
"""

import collections
import importlib.metadata
import platform
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import mpijax

from . import _native
from ._platform import cuda, mpi, system
from ._platform.mpi import MPI
from ._platform.placement import Placement
from ._runtime.communicator import placements as _placements
from ._xla_bridge import bridge_library

mpijax.init()
RANK, SIZE = mpijax.rank(), mpijax.size()
_THREAD_LEVELS = {MPI.THREAD_SERIALIZED: "serialized", MPI.THREAD_MULTIPLE: "multiple"}


def _sharding_status() -> str:
    """Says whether sharded programs are enabled, could be enabled, or why they cannot be."""
    if mpijax.config.sharding:
        return f"on, with {jax.process_count()} JAX process(es)"
    return bridge_library.incompatibility() or "ready; start such a program with mpijax-run"


def _describe_nccl() -> str:
    """Returns the version and the file of the NCCL library that this rank has loaded."""
    if not cuda.job.has_gpus:
        return "no GPU"
    if not _native.load_nccl():
        return "libnccl.so.2 cannot be loaded"
    code = _native.nccl_version()
    return f"{code // 10000}.{code // 100 % 100}.{code % 100} from {_native.nccl_path()}"


def _describe_setup() -> dict[str, str]:
    """Returns one line of the report for each topic. All ranks must call this function."""
    version = importlib.metadata.version
    per_node = collections.Counter(collections.Counter(p.node for p in _placements).values())
    cores = sorted({placement.cores.bit_count() for placement in _placements})
    devices = collections.Counter(MPI.COMM_WORLD.allgather(jax.local_devices()[0].device_kind))
    setup = {
        "versions": f"mpijax {mpijax.__version__}, Python {platform.python_version()}, "
        + ", ".join(f"{name} {version(name)}" for name in ("jax", "jaxlib", "mpi4py")),
        "MPI": f"{mpi.library()}, thread level {_THREAD_LEVELS[MPI.Query_thread()]}",
        "ranks": f"{SIZE}: "
        + ", ".join(f"{n} on each of {nodes} node(s)" for n, nodes in per_node.items()),
        "binding": f"each rank may use {' or '.join(map(str, cores))} core(s)",
        "devices": ", ".join(f"{kind} on {count} rank(s)" for kind, count in devices.items()),
        "transport": f"{mpijax.world().transport}, with {_native.instruction_set()} kernels",
    }
    setup["sharding"] = _sharding_status()
    # JAX has started by now, and has loaded its choice of NCCL.
    libraries = collections.Counter(MPI.COMM_WORLD.allgather(_describe_nccl()))
    if cuda.job.has_gpus:
        setup["NCCL"] = "; ".join(f"{each} on {count} rank(s)" for each, count in libraries.items())
        routes = {
            "nccl": _native.load_nccl(),
            "mpi (if asked for)": _native.mpi_may_be_cuda_aware(),
            "staged": True,
        }
        available = ", ".join(name for name, found in routes.items() if found)
        setup["GPU routes"] = f"{mpijax.config.gpu_transport}, of {available}"
    return setup


def _shares_cores(placements: list[Placement]) -> bool:
    """Returns whether two ranks on a host may run on the same core. ``cores`` is a bit mask."""
    used_cores: dict[str, int] = collections.defaultdict(int)
    for placement in placements:
        if used_cores[placement.host] & placement.cores:
            return True
        used_cores[placement.host] |= placement.cores
    return False


def _warnings() -> Iterator[str]:
    """Yields each problem with the setup, together with its remedy."""
    if SIZE == 1:
        yield "only one rank is running; to check several, run `mpiexec -n 2 python -m mpijax`"
    if system.IS_LINUX and _shares_cores(_placements):  # macOS cannot bind a process to cores.
        yield (
            "ranks share cores, so their XLA thread pools compete; bind each rank to its own cores "
            "with `mpiexec --bind-to core` or `srun --cpu-bind=cores`"
        )
    share_a_node = len({placement.node for placement in _placements}) < SIZE
    folder = mpijax.config.shm_dir
    if (
        share_a_node
        and mpijax.config.shm
        and mpijax.config.two_level
        and mpijax.world().transport == "mpi"
    ):
        yield f"{folder} is full or missing, so MPI is used; enlarge it or set MPIJAX_SHM_DIR"
    elif share_a_node and mpijax.config.shm and shutil.disk_usage(folder).free < 128 << 20:
        yield f"{folder} has under 128 MiB free; enlarge it (docker: --shm-size=1g)"


def _results_and_expectations() -> dict[str, tuple[Any, Any]]:
    """Makes a few calls, and returns the actual and the expected result of each by name."""
    ranks = np.arange(SIZE)
    rows = np.arange(SIZE * 50_000, dtype=np.int32).reshape(SIZE, -1)
    return {
        "allreduce": (mpijax.allreduce(rows + RANK), SIZE * rows + ranks.sum()),
        "complex max": (mpijax.allreduce(complex(RANK, -RANK), "max"), (SIZE - 1) * (1 - 1j)),
        "bcast": (mpijax.bcast(RANK, SIZE - 1), SIZE - 1),
        "allgather": (mpijax.allgather(RANK), ranks),
        "alltoall": (mpijax.alltoall(rows + RANK), rows[RANK] + ranks[:, None]),
        "sendrecv": (
            mpijax.sendrecv(RANK, dest=(RANK + 1) % SIZE, source=(RANK - 1) % SIZE),
            ranks[RANK - 1],
        ),
        "gradient": (jax.grad(mpijax.allreduce)(1.0), SIZE),
    }


def _seconds_per_call(call: Callable[[Any], Any], size: int, repeats: int) -> float:
    """Times ``call`` on ``size`` bytes inside a compiled loop, after a run that compiles it."""
    loop = jax.jit(lambda x, n: jax.lax.fori_loop(0, n, lambda _, y: call(y) * (1 / SIZE), x))
    x = loop(np.ones(size // 4, np.float32), 1).block_until_ready()
    start = time.perf_counter()
    loop(x, repeats).block_until_ready()
    return (time.perf_counter() - start) / repeats


def main() -> int:
    """Prints the report on rank 0, and returns 1 if a check failed on any rank, or else 0."""
    mpijax.use_local_gpu()
    lines = _describe_setup()
    failed = [
        name for name, pair in _results_and_expectations().items() if not np.array_equal(*pair)
    ]
    failed = sorted({name for names in MPI.COMM_WORLD.allgather(failed) for name in names})
    lines["checks"] = f"FAILED: {', '.join(failed)}" if failed else "passed"
    for call in (mpijax.allreduce, mpijax.bcast, mpijax.shift):
        small, large = _seconds_per_call(call, 8, 1000), _seconds_per_call(call, 4 << 20, 10)
        lines[call.__name__] = (
            f"{small * 1e6:.1f} µs at 8 B, {(4 << 20) / large / 1e9:.1f} GB/s at 4 MiB"
        )
    if RANK == 0:
        for name, line in [*lines.items(), *(("warning", each) for each in _warnings())]:
            print(f"{name + ':':12}{line}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
