"""Times stats.mbar on two ranks against pymbar's fastest solver on the same two cores.

    python benchmarks/mbar.py [--states K] [--samples N] [--seconds S]

The states are harmonic wells along a line, in float64. mpijax's time includes the covariance and
the overlap. pymbar's is that of its constructor, which computes neither. Each solver runs twice in
a process of its own, and the second run counts, because the first one compiles. pymbar's solvers
first compete on a smaller problem, and only the fastest takes the whole one.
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
# The trials have the number of samples divided by this.
TRIAL_DIVISOR = 20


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


def sizes(states: int, samples: int) -> list[str]:
    return ["--states", str(states), "--samples", str(samples)]


def pymbar_runs(cores: str, problem: list[str], solver: str, seconds: float) -> list[Any]:
    """Returns the reports of the runs that finished within ``seconds`` each."""
    script = [sys.executable, __file__, *problem, "--solver", solver, "--seconds", str(seconds)]
    job = subprocess.run(["taskset", "--cpu-list", cores, *script], stdout=subprocess.PIPE)
    if job.returncode != -signal.SIGALRM:
        job.check_returncode()
    return [json.loads(line) for line in job.stdout.splitlines() if line.startswith(b"{")]


def fastest_solver(cores: str, problem: list[str], limit: float) -> str:
    """Tries each of pymbar's solvers, and stops those that are far behind the fastest so far."""
    seconds = {}
    for solver in SOLVERS:
        if runs := pymbar_runs(cores, problem, solver, limit):
            seconds[solver] = min(map(by_seconds, runs))
            limit = min(limit, 2 * runs[0]["seconds"])
        outcome = duration(seconds[solver]) if runs else f"stopped after {duration(limit)}"
        print(f"Trial of pymbar's {solver}: {outcome}", flush=True)
    return min(seconds, key=seconds.__getitem__)


def print_row(name: str, first: Any, last: list[Any], baseline: float) -> None:
    """Prints a row of the table. ``last`` has each process's report of its second run."""
    seconds = max(map(by_seconds, last))
    cpu, memory = (sum(run[key] for run in last) for key in ("cpu_seconds", "peak_bytes"))
    print(
        f"| {name} | {duration(first['seconds'])} | {duration(seconds)} | "
        f"{seconds / baseline:.1f}× | {duration(cpu)} | {memory / 2**30:.1f} GiB |"
    )


def compare(options: argparse.Namespace) -> None:
    problem = sizes(options.states, options.samples)
    # Each of the two ranks reports a slow run, which compiles, and a fast run.
    ours = sorted(reports(mpiexec(), __file__, *problem, "--solver", "mpijax"), key=by_seconds)
    cores = ",".join(sorted({str(core) for run in ours for core in run["cores"]}))
    trial = sizes(options.states, options.samples // TRIAL_DIVISOR)
    solver = fastest_solver(cores, trial, options.seconds)
    theirs = pymbar_runs(cores, problem, solver, options.seconds)
    if len(theirs) < 2:
        sys.exit(f"pymbar's {solver} was stopped; raise --seconds")

    print("| Solver | First run | Second run | Ratio | CPU time | Peak memory |")
    print("|---|---|---|---|---|---|")
    print_row("`stats.mbar`, two ranks", ours[-1], ours[:2], ours[1]["seconds"])
    print_row(f"pymbar, {solver}", theirs[0], theirs[1:], ours[1]["seconds"])
    difference = np.subtract(theirs[1]["free_energies"], ours[0]["free_energies"])
    print(f"The free energies differ by at most {np.abs(difference).max():.0e}.")


def by_seconds(run: Any) -> float:
    return run["seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--states", type=int, default=64)
    parser.add_argument("--samples", type=int, default=10**6)
    parser.add_argument("--seconds", type=float, default=180, help="the limit of a run of pymbar")
    parser.add_argument("--solver", choices=["mpijax", *SOLVERS], help="run only this one, here")
    options = parser.parse_args()
    {None: compare, "mpijax": run_mpijax}.get(options.solver, run_pymbar)(options)


if __name__ == "__main__":
    main()
