"""The single calls that run.py times.

Each group in ``GROUPS`` yields cases. A case is a name, and a runner for each implementation that
is installed. mpijax's runner comes first.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import baselines
import jax
import jax.numpy as jnp
import numpy as np
from baselines import mpi4jax
from mpi4py import MPI
from timing import WORLD, Runner, compare, compiled_loop, from_python
from units import name_size

import mpijax

RANK, SIZE = WORLD.rank, WORLD.size
SIZES = [8, 2**10, 2**16, 2**20, 2**24, 2**27]
FEW_SIZES = [8, 2**16, 2**24]
RING = {"dest": (RANK + 1) % SIZE, "source": (RANK - 1) % SIZE}

Runners = dict[str, Runner]
Cases = Iterator[tuple[str, Runners]]


def payload(size: int, dtype: Any = np.float32) -> np.ndarray:
    return np.ones(size // np.dtype(dtype).itemsize, dtype)


def pair(runner: Callable[..., Runner], ours: Any, theirs: Any, *state: Any) -> Runners:
    """Makes a runner from mpijax's function, and from mpi4jax's if mpi4jax is installed."""
    bodies = {"mpijax": ours, "mpi4jax": theirs} if mpi4jax else {"mpijax": ours}
    return {name: runner(body, *state) for name, body in bodies.items()}


def loops(ours: Any, theirs: Any, state: Any) -> Runners:
    """Makes compiled loops in which every iteration rewrites the buffers, as real programs do."""

    def rewriting(call: Any) -> Any:
        return lambda x: jax.tree.map(lambda leaf: leaf * (1 / SIZE), call(x))

    return pair(compiled_loop, rewriting(ours), rewriting(theirs), state)


def mpi4jax_sum(x: Any) -> Any:
    return mpi4jax.allreduce(x, MPI.SUM)


def allreduce() -> Cases:
    for size in SIZES:
        x = payload(size)
        yield (
            name_size(size),
            loops(mpijax.allreduce, mpi4jax_sum, x) | baselines.allreduce_runners(x),
        )


def kernels() -> Cases:
    """Compares other reduction kernels with mpijax's float32 sum of the same number of bytes.

    The loops do not rewrite their buffers, so only the call is timed.
    """
    for size in (2**16, 2**20, 2**24):
        for op, dtype in (("sum", np.complex128), ("max", np.float32)):
            ours = compiled_loop(
                functools.partial(mpijax.allreduce, op=op), 0 * payload(size, dtype)
            )
            plain = compiled_loop(mpijax.allreduce, 0 * payload(size))
            yield (
                f"{np.dtype(dtype)} {op}, {name_size(size)}",
                {"mpijax": ours, "float32 sum": plain},
            )


def fused() -> Cases:
    """Compares work that is one call in mpijax with the several calls that mpi4jax needs."""
    leaves = [payload(2**10)] * 100
    yield "100 leaves of 1 KiB", loops(mpijax.allreduce, lambda x: [*map(mpi4jax_sum, x)], leaves)

    def mpi4jax_logsumexp(x: Any) -> Any:
        top = mpi4jax.allreduce(x.max(), MPI.MAX)
        return top + jnp.log(mpi4jax_sum(jnp.exp(x - top).sum()))

    x = np.linspace(0, 1, 64, dtype=np.float32)
    yield (
        "logsumexp of 64",
        loops(lambda x: x - mpijax.logsumexp(x), lambda x: x - mpi4jax_logsumexp(x), x),
    )


def _on_rows(size: int) -> np.ndarray:
    return np.ones((SIZE, max(size // 4 // SIZE, 1)), np.float32)


def _spread(row: Any) -> Any:
    """Repeats a row for each rank, so that a reduce_scatter can be the body of a loop."""
    return jnp.broadcast_to(row, (SIZE, *row.shape))


# Each entry has mpijax's call, mpi4jax's call, and a function that makes an operand from a size.
OPERATIONS = {
    "bcast": (mpijax.bcast, lambda x: mpi4jax.bcast(x, 0), payload),
    "allgather": (
        lambda x: mpijax.allgather(x)[RANK - 1],
        lambda x: mpi4jax.allgather(x)[RANK - 1],
        payload,
    ),
    "alltoall": (mpijax.alltoall, lambda x: mpi4jax.alltoall(x), _on_rows),
    "reduce_scatter": (
        lambda x: _spread(mpijax.reduce_scatter(x)),
        lambda x: _spread(mpi4jax_sum(x)[RANK]),
        _on_rows,
    ),
    "shift": (mpijax.shift, lambda x: mpi4jax.sendrecv(x, x, **RING), payload),
    "sendrecv": (
        lambda x: mpijax.sendrecv(x, **RING),
        lambda x: mpi4jax.sendrecv(x, x, **RING),
        payload,
    ),
    "allreduce": (mpijax.allreduce, mpi4jax_sum, payload),
    "max": (lambda x: mpijax.allreduce(x, "max"), lambda x: mpi4jax.allreduce(x, MPI.MAX), payload),
    "reduce": (mpijax.reduce, lambda x: mpi4jax.reduce(x, MPI.SUM, 0), payload),
    "scan": (mpijax.scan, lambda x: mpi4jax.scan(x, MPI.SUM), payload),
}


def operation(name: str) -> Cases:
    ours, theirs, state = OPERATIONS[name]
    for size in FEW_SIZES:
        yield name_size(size), loops(ours, theirs, state(size))


def without_shm(name: str) -> Cases:
    before, mpijax.config.shm = mpijax.config.shm, False
    yield from operation(name)
    mpijax.config.shm = before


def overlap() -> Cases:
    """Overlaps a transfer of 32 MiB with matrix products that take as long as the transfer."""
    x, matrix = payload(2**25), np.full((256, 256), 1 / 256, np.float32)

    def compute(products: int, m: Any) -> Any:
        return jax.lax.fori_loop(0, products, lambda _, m: m @ matrix, m)

    def swap(work: Any, x: Any, m: Any) -> Any:
        sending = mpijax.isend(x, RING["dest"])
        both = mpijax.irecv(x, RING["source"]).overlap(work, m)
        sending.wait()
        return both

    hundred = compiled_loop(functools.partial(compute, 100), matrix)
    for name, blocking, overlapped in [
        ("iallreduce", mpijax.allreduce, lambda work, x, m: mpijax.iallreduce(x).overlap(work, m)),
        ("isend and irecv", functools.partial(mpijax.sendrecv, **RING), swap),
    ]:
        transfer = compiled_loop(blocking, 0 * x)
        times = compare({"transfer": transfer, "hundred": hundred}, 5)
        work = functools.partial(compute, round(100 * times["transfer"] / times["hundred"]))
        yield (
            name,
            {
                "mpijax": compiled_loop(
                    lambda s, f=overlapped, work=work: f(work, *s), (0 * x, matrix)
                ),
                "the blocking transfer alone": transfer,
                "the computation alone": compiled_loop(work, matrix),
            },
        )


def through_the_host() -> Cases:
    """Compares an allreduce on a GPU with a copy to the host, mpi4py, and a copy back."""

    def by_hand(x: Any) -> Any:
        on_host = np.array(x)
        WORLD.Allreduce(MPI.IN_PLACE, on_host)
        return jax.device_put(on_host)

    for size in FEW_SIZES:
        x, calls = jax.device_put(payload(size)), (mpijax.jit(mpijax.allreduce), by_hand)
        yield (
            name_size(size),
            {
                name: from_python(call, x)
                for name, call in zip(("mpijax", "by hand"), calls, strict=True)
            },
        )


def exact() -> Cases:
    x = np.random.default_rng(RANK).normal(size=10**6)
    sums = {"mpijax": functools.partial(mpijax.sum, exact=True), "plain sum": mpijax.sum}
    on_device = jax.device_put(x)
    yield (
        "10⁶ float64 values",
        {name: from_python(mpijax.jit(f), on_device) for name, f in sums.items()},
    )


def profiled() -> Cases:
    def with_profile(runner: Runner, repeats: int) -> None:
        with mpijax.profile():
            runner(repeats)

    for size in (8, 2**16):
        runner = loops(mpijax.allreduce, mpi4jax_sum, payload(size))["mpijax"]
        yield (
            f"an allreduce of {name_size(size)}",
            {
                "mpijax": runner,
                "under profile()": functools.partial(with_profile, runner),
            },
        )


def python() -> Cases:
    """Times single calls from Python, in which dispatch takes most of the time."""
    x = jnp.ones(2, np.float32)
    yield (
        "one jitted call",
        pair(from_python, mpijax.jit(mpijax.allreduce), jax.jit(mpi4jax_sum), x),
    )
    ours = {"mpijax": mpijax.jit(mpijax.allreduce), "mpijax in jax.jit": jax.jit(mpijax.allreduce)}
    yield "mpijax.jit against jax.jit", {name: from_python(f, x) for name, f in ours.items()}
    yield "one eager call", pair(from_python, mpijax.allreduce, mpi4jax_sum, x)


def compiling() -> Cases:
    def compile_step(call: Any, tree: Any) -> Any:
        return jax.jit(lambda tree: call(tree)).lower(tree).compile()

    leaves = [payload(4 * (1 + i % 7)) for i in range(1000)]
    steps = (
        functools.partial(compile_step, f)
        for f in (mpijax.allreduce, lambda x: [*map(mpi4jax_sum, x)])
    )
    yield "1,000 leaves", pair(from_python, *steps, leaves)


GROUPS: dict[str, Callable[[], Cases]] = {
    "allreduce": allreduce,
    "kernels": kernels,
    "fused": fused,
    **{name: functools.partial(operation, name) for name in list(OPERATIONS)[:6]},
    **{
        f"{name}, no shm": functools.partial(without_shm, name)
        for name in OPERATIONS
        if name != "sendrecv"
    },
    "overlap": overlap,
    "host": through_the_host,
    "exact": exact,
    "profile": profiled,
    "python": python,
    "compiling": compiling,
}
