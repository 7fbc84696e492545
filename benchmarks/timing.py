"""Times several implementations of the same work in turn, so that noise affects all equally."""

import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from mpi4py import MPI

WORLD = MPI.COMM_WORLD

# A runner does its work the given number of times, and returns when the work has finished.
Runner = Callable[[int], Any]


def compiled_loop(body: Callable[[Any], Any], state: Any) -> Runner:
    """Returns a runner that repeats ``body`` inside one jitted loop, on donated buffers."""

    def loop(state: Any, repeats: int) -> Any:
        return jax.lax.fori_loop(0, repeats, lambda _, carry: body(carry), state)

    program = jax.jit(loop, donate_argnums=0)
    held = [jax.tree.map(jax.numpy.array, state)]

    def run(repeats: int) -> None:
        held[0] = jax.block_until_ready(program(held[0], repeats))

    return run


def from_python(function: Callable[[Any], Any], argument: Any) -> Runner:
    """Returns a runner that calls ``function`` in a Python loop, so that dispatch is timed too."""

    def run(repeats: int) -> None:
        for _ in range(repeats):
            result = function(argument)
        jax.block_until_ready(result)

    return run


def _seconds(runner: Runner, repeats: int) -> float:
    WORLD.Barrier()
    start = time.perf_counter()
    runner(repeats)
    return WORLD.allreduce(time.perf_counter() - start, MPI.MAX)


def _samples(runner: Runner, seconds: float) -> Iterator[float]:
    """Yields the seconds per repeat, from runs that take at least half of ``seconds``.

    The number of repeats grows after every run that is too short. A single calibration would leave
    the number too low if that one run had stalled.
    """
    _seconds(runner, 1)  # The first run compiles.
    repeats = 1
    while True:
        if (taken := _seconds(runner, repeats)) < seconds / 2:
            repeats *= 4 if taken < seconds / 8 else 2
        else:
            yield taken / repeats


def cpu_ticks() -> tuple[int, int]:
    """Returns the CPU ticks that the hypervisor has taken from this machine, and all ticks."""
    ticks = [int(field) for field in Path("/proc/stat").read_text().split()[1:9]]
    return ticks[7], sum(ticks)


def compare(
    runners: dict[str, Runner],
    rounds: int,
    seconds: float = 0.04,
    prepare: Callable[[str], Any] = lambda name: None,
) -> dict[str, float]:
    """Returns each runner's seconds per repeat on the slowest rank, as a median over the rounds.

    ``prepare`` is called with a runner's name before each of that runner's turns.
    """
    samples = {name: _samples(runner, seconds) for name, runner in runners.items()}
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name in runners:
            prepare(name)
            times[name].append(next(samples[name]))
    return {name: statistics.median(each) for name, each in times.items()}
