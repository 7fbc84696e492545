"""Shows how the time and memory of the statistics grow with the samples.

mpiexec -n 2 --bind-to core python benchmarks/scaling.py
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from timing import WORLD, compare

import mpijax
from mpijax import stats

SAMPLES = [10**5, 10**6, 10**7]  # on each rank
STATISTICS: dict[str, Callable[[Array], Any]] = {
    "var": mpijax.var,
    "chain_stats": lambda x: stats.chain_stats(x.reshape(100, -1)),
    "importance_stats": lambda x: stats.importance_stats(x, x),
    "psis": lambda x: stats.psis(x, max_tail=int(3.1 * (x.size * WORLD.size) ** 0.5)),
    "quantile": lambda x: stats.quantile(x, 0.5),
    "ess (bulk)": lambda x: stats.ess(x.reshape(100, -1)),
    "resample": lambda x: stats.resample(jax.random.key(0), x, x),
}


def cost(statistic: Callable[[Array], Any], samples: int) -> str:
    x = jax.random.normal(mpijax.random.rank_key(jax.random.key(0)), (samples,))
    program = jax.jit(statistic).lower(x).compile()

    def run(repeats: int) -> None:
        for _ in range(repeats):
            jax.block_until_ready(program(x))

    seconds = compare({"only": run}, rounds=1 if samples > 10**6 else 3)["only"]
    scratch = program.memory_analysis().temp_size_in_bytes
    return f"{seconds / samples * 1e9:.1f} ns, {scratch / samples:.0f} B"


def main() -> None:
    rows = [["Per sample", *(f"{samples:,}" for samples in SAMPLES)], ["---"] * (len(SAMPLES) + 1)]
    rows += [[name, *(cost(f, samples) for samples in SAMPLES)] for name, f in STATISTICS.items()]
    if WORLD.rank == 0:
        print("\n".join(f"| {' | '.join(row)} |" for row in rows))


if __name__ == "__main__":
    main()
