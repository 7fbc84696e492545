"""Times stats.mbar on two ranks against each of pymbar's solvers on the same two cores.

    python benchmarks/mbar.py [--states K] [--samples N] [--seconds S]

The states are harmonic wells along a line, in float64. mpijax's time includes the covariance and
the overlap. pymbar's is that of its constructor, which computes neither. Each solver runs twice in
a process of its own, and the second run counts, because the first one compiles.
"""

import argparse
import json
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from jobs import mpiexec, reports
from units import duration

# The value is pymbar's `solver_protocol`. The likely winners come first, so that they set the time
# after which the others are stopped.
SOLVERS: dict[str, Any] = {
    "dogleg": ({"method": "dogleg"},),
    "trust-exact": ({"method": "trust-exact"},),
    "adaptive": ({"method": "adaptive", "options": {"min_sc_iter": 0}},),
    "default": "default",
    "L-BFGS-B": ({"method": "L-BFGS-B"},),
    "jax": "jax",
}
# A solver counts only if its free energies are this near ours. Their statistical error is 0.01.
AGREEMENT = 1e-4


def wells(states: int, samples: int, rank: int = 0, size: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Returns one rank's share of the energies and the states' indices."""
    rng = np.random.default_rng(0)
    centres, stiffness = np.arange(states), rng.uniform(1, 4, states)
    state = np.arange(samples) * states // samples
    x = centres[state] + rng.normal(size=samples) / np.sqrt(stiffness[state])
    x, state = (np.array_split(each, size)[rank] for each in (x, state))
    u = x[:, None] - centres
    u *= u
    u *= stiffness / 2
    return u, state


def report(solve: Callable[[], Any], runs: int, limit: float = 0) -> None:
    """Prints a line of JSON after each run. A run that takes ``limit`` seconds ends the process."""
    for _ in range(runs):
        signal.setitimer(signal.ITIMER_REAL, limit)
        start, cpu_start = time.perf_counter(), time.process_time()
        free_energies = np.asarray(solve()).tolist()
        line = {
            "seconds": time.perf_counter() - start,
            "cpu_seconds": time.process_time() - cpu_start,
            "free_energies": free_energies,
            "peak_bytes": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
            "cores": sorted(os.sched_getaffinity(0)),
        }
        os.write(sys.stdout.fileno(), f"{json.dumps(line)}\n".encode())
    signal.setitimer(signal.ITIMER_REAL, 0)


def run_mpijax(options: argparse.Namespace) -> None:
    import jax

    import mpijax

    jax.config.update("jax_enable_x64", True)
    u, state = jax.device_put(wells(options.states, options.samples, mpijax.rank(), mpijax.size()))
    mpijax.barrier()
    report(lambda: jax.block_until_ready(mpijax.stats.mbar(u, state)).free_energies, 2)


def run_pymbar(options: argparse.Namespace) -> None:
    import logging

    logging.disable(logging.WARNING)
    import pymbar

    u, state = wells(options.states, options.samples)
    u, counts = np.ascontiguousarray(u.T), np.bincount(state)
    protocol = SOLVERS[options.solver]
    report(lambda: pymbar.MBAR(u, counts, solver_protocol=protocol).f_k, 2, options.seconds)


def pymbar_runs(cores: str, sizes: list[str], solver: str, seconds: float) -> list[Any]:
    """Returns the reports of the runs that finished within ``seconds`` each."""
    script = [sys.executable, __file__, *sizes, "--solver", solver, "--seconds", str(seconds)]
    job = subprocess.run(["taskset", "--cpu-list", cores, *script], stdout=subprocess.PIPE)
    if job.returncode != -signal.SIGALRM:
        job.check_returncode()
    return [json.loads(line) for line in job.stdout.splitlines() if line.startswith(b"{")]


def compare(options: argparse.Namespace) -> None:
    sizes = ["--states", str(options.states), "--samples", str(options.samples)]
    runs = sorted(reports(mpiexec(), __file__, *sizes, "--solver", "mpijax"), key=by_seconds)
    first, ours = runs[-1], runs[1]  # Each of the two ranks reports a slow run and a fast run.
    cores = ",".join(sorted({str(core) for run in runs for core in run["cores"]}))
    memory = sum(run["peak_bytes"] for run in runs[:2])

    print("| Solver | First run | Second run | Ratio | CPU time | Peak memory | Difference |")
    print("|---|---|---|---|---|---|---|")
    times = f"{duration(first['seconds'])} | {duration(ours['seconds'])}"
    cpu = duration(sum(run["cpu_seconds"] for run in runs[:2]))
    print(f"| `stats.mbar`, two ranks | {times} | 1× | {cpu} | {memory / 2**30:.1f} GiB | |")
    limit, fastest = options.seconds, np.inf
    for solver in SOLVERS:
        if not (theirs := pymbar_runs(cores, sizes, solver, limit)):
            print(f"| pymbar, {solver} | stopped after {duration(limit)} | | | | | |", flush=True)
            continue
        best = min(theirs, key=by_seconds)
        second = duration(theirs[1]["seconds"]) if theirs[1:] else "stopped"
        difference = np.abs(np.subtract(best["free_energies"], ours["free_energies"])).max()
        print(
            f"| pymbar, {solver} | {duration(theirs[0]['seconds'])} | "
            f"{second} | {best['seconds'] / ours['seconds']:.1f}× | "
            f"{duration(best['cpu_seconds'])} | {best['peak_bytes'] / 2**30:.1f} GiB | "
            f"{difference:.0e} |",
            flush=True,
        )
        if difference < AGREEMENT:
            fastest = min(fastest, best["seconds"])
            limit = min(limit, 1.25 * theirs[0]["seconds"] + 2)
    if fastest < np.inf:
        print(f"pymbar's fastest solver takes {fastest / ours['seconds']:.1f} times as long.")


def by_seconds(run: Any) -> float:
    return run["seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--states", type=int, default=64)
    parser.add_argument("--samples", type=int, default=10**6)
    parser.add_argument("--seconds", type=float, default=60, help="the limit of a run of pymbar")
    parser.add_argument("--solver", choices=["mpijax", *SOLVERS], help="run only this one, here")
    options = parser.parse_args()
    {None: compare, "mpijax": run_mpijax}.get(options.solver, run_pymbar)(options)


if __name__ == "__main__":
    main()
