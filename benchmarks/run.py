"""Times a float32 allreduce beside mpi4jax's.

mpiexec -n 2 --bind-to core python benchmarks/run.py
"""

import statistics

import mpi4jax
import numpy as np
from mpi4py import MPI
from timing import WORLD, compare, compiled_loop

import mpijax

SIZES = [8, 2**10, 2**16, 2**20, 2**24, 2**27]


def main() -> None:
    ratios = []
    for size in SIZES:
        x = np.ones(size // 4, np.float32)
        runners = {
            "mpijax": compiled_loop(lambda x: mpijax.allreduce(x / WORLD.size), x),
            "mpi4jax": compiled_loop(lambda x: mpi4jax.allreduce(x / WORLD.size, MPI.SUM), x),
        }
        times = compare(runners, rounds=7)
        ratios.append(times["mpi4jax"] / times["mpijax"])
        if WORLD.rank == 0:
            print(f"{size:>10} B {times['mpijax'] * 1e6:10.2f} µs {ratios[-1]:6.1f}×", flush=True)
    if WORLD.rank == 0:
        print(f"geometric mean {statistics.geometric_mean(ratios):.1f}×")


if __name__ == "__main__":
    main()
