"""Says what mpijax has found, and checks it across the ranks: ``mpiexec -n 2 python -m mpijax``."""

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
from ._platform import cuda, mpi
from ._platform.mpi import MPI
from ._platform.placement import Placement
from ._runtime.communicator import placements as _placements
from ._xla_bridge import bridge_library

mpijax.init()
RANK, SIZE = mpijax.rank(), mpijax.size()
_THREAD_LEVELS = {MPI.THREAD_SERIALIZED: "serialized", MPI.THREAD_MULTIPLE: "multiple"}


def _sharding() -> str:
    if mpijax.config.sharding:
        return f"on, with {jax.process_count()} JAX process(es)"
    return bridge_library.incompatibility() or "ready; start such a program with mpijax-run"


def _findings() -> dict[str, str]:
    version = importlib.metadata.version
    per_node = collections.Counter(collections.Counter(p.node for p in _placements).values())
    cores = sorted({placement.cores.bit_count() for placement in _placements})
    devices = collections.Counter(MPI.COMM_WORLD.allgather(jax.local_devices()[0].device_kind))
    findings = {
        "versions": f"mpijax {mpijax.__version__}, Python {platform.python_version()}, "
        + ", ".join(f"{name} {version(name)}" for name in ("jax", "jaxlib", "mpi4py")),
        "MPI": f"{mpi.library()}, thread level {_THREAD_LEVELS[MPI.Query_thread()]}",
        "ranks": f"{SIZE}: "
        + ", ".join(f"{n} on each of {nodes} node(s)" for n, nodes in per_node.items()),
        "binding": f"each rank may use {' or '.join(map(str, cores))} core(s)",
        "devices": ", ".join(f"{kind} on {count} rank(s)" for kind, count in devices.items()),
        "transport": f"{mpijax.world().transport}, with {_native.instruction_set()} kernels",
    }
    findings["sharding"] = _sharding()
    if cuda.job.has_gpus:
        routes = {
            "nccl": _native.has_nccl(),
            "mpi (if asked for)": _native.mpi_may_be_cuda_aware(),
            "staged": True,
        }
        available = ", ".join(name for name, found in routes.items() if found)
        findings["GPU routes"] = f"{mpijax.config.gpu_transport}, of {available}"
    return findings


def _shares_cores(placements: list[Placement]) -> bool:
    taken: dict[str, int] = collections.defaultdict(int)
    for placement in placements:
        if taken[placement.host] & placement.cores:
            return True
        taken[placement.host] |= placement.cores
    return False


def _advice() -> Iterator[str]:
    if SIZE == 1:
        yield "this is one rank; to check several, run `mpiexec -n 2 python -m mpijax`"
    if _shares_cores(_placements):
        yield (
            "ranks share cores, so their XLA thread pools fight over them; give each its own with "
            "`mpiexec --bind-to core` or `srun --cpu-bind=cores`"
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


def _checks() -> dict[str, tuple[Any, Any]]:
    everyone = np.arange(SIZE)
    rows = np.arange(SIZE * 50_000, dtype=np.int32).reshape(SIZE, -1)
    return {
        "allreduce": (mpijax.allreduce(rows + RANK), SIZE * rows + everyone.sum()),
        "complex max": (mpijax.allreduce(complex(RANK, -RANK), "max"), (SIZE - 1) * (1 - 1j)),
        "bcast": (mpijax.bcast(RANK, SIZE - 1), SIZE - 1),
        "allgather": (mpijax.allgather(RANK), everyone),
        "alltoall": (mpijax.alltoall(rows + RANK), rows[RANK] + everyone[:, None]),
        "sendrecv": (
            mpijax.sendrecv(RANK, dest=(RANK + 1) % SIZE, source=(RANK - 1) % SIZE),
            everyone[RANK - 1],
        ),
        "gradient": (jax.grad(mpijax.allreduce)(1.0), SIZE),
    }


def _seconds(call: Callable[[Any], Any], size: int, repeats: int) -> float:
    loop = jax.jit(lambda x, n: jax.lax.fori_loop(0, n, lambda _, y: call(y) * (1 / SIZE), x))
    x = loop(np.ones(size // 4, np.float32), 1).block_until_ready()
    start = time.perf_counter()
    loop(x, repeats).block_until_ready()
    return (time.perf_counter() - start) / repeats


def main() -> int:
    mpijax.use_local_gpu()
    lines = _findings()
    wrong = [name for name, pair in _checks().items() if not np.array_equal(*pair)]
    wrong = sorted({name for theirs in MPI.COMM_WORLD.allgather(wrong) for name in theirs})
    lines["checks"] = f"FAILED: {', '.join(wrong)}" if wrong else "passed"
    for call in (mpijax.allreduce, mpijax.bcast, mpijax.shift):
        small, large = _seconds(call, 8, 1000), _seconds(call, 4 << 20, 10)
        lines[call.__name__] = (
            f"{small * 1e6:.1f} µs at 8 B, {(4 << 20) / large / 1e9:.1f} GB/s at 4 MiB"
        )
    if RANK == 0:
        for name, line in [*lines.items(), *(("warning", each) for each in _advice())]:
            print(f"{name + ':':12}{line}")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
