"""Checks how the cost of every public function that takes data grows with the number of samples.

Each function is measured with n and 10n samples per rank, and is flagged if its compile time, run
time or memory grows faster than expected.

    mpiexec -n 2 --bind-to core python benchmarks/scaling.py [--samples N] [--only NAME ...]
"""

import argparse
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from timing import WORLD
from units import duration

import mpijax
from mpijax import linalg, stats

RANK, SIZE = WORLD.rank, WORLD.size
NEXT, PREVIOUS = (RANK + 1) % SIZE, (RANK - 1) % SIZE
GRID = mpijax.Grid(2, periodic=True)
WITHOUT_DATA = (
    "barrier init is_initialized jit local_rank rank recover size synchronize use_local_gpu world "
    "partition profile allgather_object bcast_object gather_object"
)


def shares(x: Array) -> list[int]:
    return [len(x) // SIZE] * SIZE


def relay(x: Array) -> Array:
    mpijax.send(x, NEXT if NEXT else None)
    return mpijax.recv(x, PREVIOUS if RANK else None)


def chains(x: Array) -> Array:
    return x.reshape(100, -1)


def by_name(module: Any, names: str) -> dict[str, Callable[[Array], Any]]:
    return {name: getattr(module, name) for name in names.split()}


CASES: dict[str, Callable[[Array], Any]] = {
    **by_name(mpijax, "allreduce reduce bcast allgather gather scan shift replicated"),
    "assert_replicated": lambda x: mpijax.assert_replicated(abs(x) >= 0),
    "scatter": lambda x: mpijax.scatter(x.reshape(SIZE, -1)),
    "reduce_scatter": lambda x: mpijax.reduce_scatter(x.reshape(SIZE, -1)),
    "alltoall": lambda x: mpijax.alltoall(x.reshape(SIZE, -1)),
    "allgatherv": lambda x: mpijax.allgatherv(x, [len(x)] * SIZE),
    "gatherv": lambda x: mpijax.gatherv(x, [len(x)] * SIZE),
    "scatterv": lambda x: mpijax.scatterv(x, shares(x)),
    "alltoallv": lambda x: mpijax.alltoallv(x, np.array(shares(x)), capacity=len(x)),
    "send recv": relay,
    "sendrecv": lambda x: mpijax.sendrecv(x, dest=NEXT, source=PREVIOUS),
    "isend irecv wait_all": lambda x: mpijax.wait_all(
        [mpijax.irecv(x, PREVIOUS), mpijax.isend(x, NEXT)]
    ),
    "iallreduce": lambda x: mpijax.iallreduce(x).wait(),
    "grad value_and_grad": mpijax.grad(lambda x: (x * x).sum(), replicated=True),
    **by_name(mpijax, "sum mean var std prod max min any all argmax argmin"),
    **by_name(mpijax, "logsumexp logmeanexp softmax log_softmax"),
    "sum (exact)": lambda x: mpijax.sum(x, exact=True),
    "repartition": lambda x: mpijax.repartition(x, [len(x)] * SIZE, [len(x)] * SIZE),
    "average": lambda x: mpijax.average(x, weights=abs(x)),
    "cov": lambda x: mpijax.cov(x.reshape(-1, 10)),
    "norm": linalg.norm,
    "vdot": lambda x: linalg.vdot(x, x),
    "cg": lambda x: linalg.cg(lambda v: (1 + x * x) * v, x, maxiter=10),
    "gmres": lambda x: linalg.gmres(lambda v: (1 + x * x) * v, x, restart=10, maxiter=1),
    "lstsq": lambda x: linalg.lstsq(x.reshape(-1, 10), x[::10], damping=1e-3),
    "gram": lambda x: linalg.gram(x.reshape(-1, 10)),
    "sr log_jacobian": lambda x: linalg.sr(
        linalg.log_jacobian(jax.numpy.dot, x[:10], x.reshape(-1, 10)), x[::10], damping=1e-3
    ),
    "Grid.exchange": lambda x: GRID.exchange(chains(x)),
    "Moments": lambda x: stats.Moments.of(x).update(x, abs(x)).allreduce(),
    "chain_stats": lambda x: stats.chain_stats(chains(x)),
    "weighted chain_stats": lambda x: stats.chain_stats(chains(x), chains(x)),
    "derived": lambda x: stats.derived(jax.numpy.exp, chains(x)),
    "RunningChains": lambda x: stats.RunningChains.of(chains(x), max_lag=50).stats(),
    "mcse": lambda x: stats.mcse(x.reshape(4, -1)),
    "rhat": lambda x: stats.rhat(chains(x)),
    "ess (bulk)": lambda x: stats.ess(chains(x)),
    "ess (tail)": lambda x: stats.ess(chains(x), "tail"),
    "importance_stats": lambda x: stats.importance_stats(x, x),
    "psis": lambda x: stats.psis(x, max_tail=int(3.1 * (x.size * SIZE) ** 0.5)),
    "quantile": lambda x: stats.quantile(x, 0.5),
    "quantile (gradient of 100)": jax.grad(
        lambda x: stats.quantile(x, np.linspace(0, 1, 100)).sum()
    ),
    "resample": lambda x: stats.resample(jax.random.key(0), x, x),
    "Population": lambda x: stats.Population.of(x).reweight(x).resample(jax.random.key(0)).stats(),
    "mbar": lambda x: (
        stats.mbar(
            (x[:, None] - np.array([0, 0.5])) ** 2 / 2, jax.numpy.zeros(len(x), int)
        ).covariance
    ),
}


def unmeasured() -> list[str]:
    """Returns the public functions that take data but have no entry in ``CASES``."""
    measured = {word for name in CASES for word in name.split()}
    public = [(name, getattr(m, name)) for m in (mpijax, linalg, stats) for name in m.__all__]
    functions = {name for name, value in public if callable(value) and name.islower()}
    return sorted(functions - measured - set(WITHOUT_DATA.split()))


class Cost(NamedTuple):
    """The cost of one function. Each field is the maximum over the ranks."""

    first: float  # the CPU seconds that a first call spends on tracing and compiling
    run: float  # seconds
    memory: float  # the bytes that XLA allocates for temporaries and results

    @staticmethod
    def of(function: Callable[[Array], Any], samples: int) -> "Cost":
        x = jax.device_put(np.random.default_rng(RANK).standard_normal(samples, np.float32))
        start = time.process_time()
        program = jax.jit(function).lower(x).compile()
        first, runs = time.process_time() - start, []
        while len(runs) < 10 and sum(runs) < 0.5:
            mpijax.barrier()
            start = time.perf_counter()
            jax.block_until_ready(program(x))
            mpijax.synchronize()
            runs.append(max(WORLD.allgather(time.perf_counter() - start)))
        held = program.memory_analysis()
        own = first, min(runs), held.temp_size_in_bytes + held.output_size_in_bytes
        return Cost(*np.max(WORLD.allgather(own), 0))


def flags(small: Cost, large: Cost) -> list[str]:
    """Returns the fields that grew too much when the number of samples grew tenfold.

    Compile time should not grow, and memory should grow at most tenfold. Run time may grow more,
    because of logarithmic factors and cache misses. The added constants allow for noise and for
    buffers of fixed size.
    """
    limits = Cost(1.5 * small.first + 0.3, 40 * small.run + 1e-3, 11 * small.memory + 2**20)
    return [name for name, a, b in zip(Cost._fields, large, limits, strict=True) if a > b]


def show(*cells: str) -> None:
    if RANK == 0:
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=100_000, help="n, the samples per rank")
    parser.add_argument("--only", nargs="+", help="names of functions")
    options = parser.parse_args()
    step = math.lcm(100, SIZE)
    sizes = [-(-options.samples // step) * step * factor for factor in (1, 10)]
    Cost.of(mpijax.allreduce, step)  # This keeps JAX's start-up out of the first case.
    show(
        f"{sizes[0]:,} → {sizes[1]:,}", "First call", "Run per sample", "Memory per sample", "Flags"
    )
    show(*["---"] * 5)
    for name, function in CASES.items():
        if options.only and not set(options.only) & set(name.split()):
            continue
        costs = [Cost.of(function, n) for n in sizes]
        cells = [
            (duration(cost.first), f"{cost.run / n * 1e9:.1f} ns", f"{cost.memory / n:.0f} B")
            for cost, n in zip(costs, sizes, strict=True)
        ]
        show(name, *map(" → ".join, zip(*cells, strict=True)), ", ".join(flags(*costs)))
    for name in unmeasured():
        show(name, "", "", "", "has no case here")


if __name__ == "__main__":
    main()
