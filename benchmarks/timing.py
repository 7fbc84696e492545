"""Times several implementations of the same work, interleaved, so that noise hits all alike."""

import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from mpi4py import MPI

WORLD = MPI.COMM_WORLD

# Does the work the given number of times, and returns when it is done.
Runner = Callable[[int], Any]


def compiled_loop(body: Callable[[Any], Any], state: Any) -> Runner:
    """Repeats ``body`` inside one jitted loop, on donated buffers."""

    def loop(state: Any, repeats: int) -> Any:
        return jax.lax.fori_loop(0, repeats, lambda _, carry: body(carry), state)

    program = jax.jit(loop, donate_argnums=0)
    held = [jax.tree.map(jax.numpy.array, state)]

    def run(repeats: int) -> None:
        held[0] = jax.block_until_ready(program(held[0], repeats))

    return run


def from_python(function: Callable[[Any], Any], argument: Any) -> Runner:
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
    """Seconds per repeat. Any run that is too short is made longer, so one stall fixes no count."""
    _seconds(runner, 1)  # compiles
    repeats = 1
    while True:
        if (taken := _seconds(runner, repeats)) < seconds / 2:
            repeats *= 4 if taken < seconds / 8 else 2
        else:
            yield taken / repeats


def cpu_ticks() -> tuple[int, int]:
    """The ticks that a hypervisor has taken from this machine, and all ticks."""
    ticks = [int(field) for field in Path("/proc/stat").read_text().split()[1:9]]
    return ticks[7], sum(ticks)


def compare(
    runners: dict[str, Runner],
    rounds: int,
    seconds: float = 0.04,
    prepare: Callable[[str], Any] = lambda name: None,
) -> dict[str, float]:
    """For each runner, the median over the rounds of the slowest rank's seconds per repeat."""
    samples = {name: _samples(runner, seconds) for name, runner in runners.items()}
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name in runners:
            prepare(name)
            times[name].append(next(samples[name]))
    return {name: statistics.median(each) for name, each in times.items()}
