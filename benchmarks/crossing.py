"""Counts the traffic between two simulated nodes, with two levels and with flat MPI.

MPICH can divide the ranks of one machine into "cliques", which communicate through TCP like nodes.
This script reads the counters of the loopback interface, which carries that traffic:

    export MPIR_CVAR_NUM_CLIQUES=2 MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=tcp FI_TCP_IFACE=lo
    mpiexec -n 4 python benchmarks/crossing.py
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import mpijax

REPEATS = 20
X = np.ones((4, 2**14), np.float32)  # 256 KiB
CALLS: dict[str, Callable[[], Any]] = {
    "allreduce, 8 B": functools.partial(mpijax.allreduce, X[0, :2]),
    "allreduce": functools.partial(mpijax.allreduce, X),
    "allreduce, max": functools.partial(mpijax.allreduce, X, "max"),
    "var": functools.partial(mpijax.var, X[:, : 2**11], 0),
    "bcast": functools.partial(mpijax.bcast, X),
    "allgather": functools.partial(mpijax.allgather, X),
    "reduce_scatter": functools.partial(mpijax.reduce_scatter, X),
}


def loopback() -> np.ndarray:
    """Returns the packets and bytes that the loopback interface has sent so far."""
    counters = Path("/sys/class/net/lo/statistics")
    return np.array([int((counters / name).read_text()) for name in ("tx_packets", "tx_bytes")])


def traffic(call: Callable[[], Any]) -> str:
    call()
    mpijax.barrier()
    before = loopback()
    for _ in range(REPEATS):
        call()
    mpijax.barrier()
    packets, size = (loopback() - before) / REPEATS
    return f"{packets:.0f} packets, {size / 1024:.1f} KiB"


def main() -> None:
    if mpijax.world().transport != "two-level":
        raise SystemExit(__doc__)
    columns = []
    for mpijax.config.two_level in (True, False):
        columns.append([traffic(call) for call in CALLS.values()])
    if mpijax.rank() == 0:
        print("| Call | Two levels | Flat MPI |\n|---|---|---|")
        for row in zip(CALLS, *columns, strict=True):
            print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
