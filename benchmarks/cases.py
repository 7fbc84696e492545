"""The work that is timed. Each case gives a runner for each implementation that is installed."""

import functools
import runpy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import peers
from mpi4py import MPI
from peers import mpi4jax
from timing import WORLD, Runner, compiled_loop, from_python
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
    bodies = {"mpijax": ours, "mpi4jax": theirs} if mpi4jax else {"mpijax": ours}
    return {name: runner(body, *state) for name, body in bodies.items()}


def loops(ours: Any, theirs: Any, state: Any) -> Runners:
    """Every iteration rewrites the buffers, as a real program does."""

    def rewriting(call: Any) -> Any:
        return lambda x: jax.tree.map(lambda leaf: leaf * (1 / SIZE), call(x))

    return pair(compiled_loop, rewriting(ours), rewriting(theirs), state)


def their_sum(x: Any) -> Any:
    return mpi4jax.allreduce(x, MPI.SUM)


def allreduce() -> Cases:
    for size in SIZES:
        x = payload(size)
        yield name_size(size), loops(mpijax.allreduce, their_sum, x) | peers.others(x)


def kernels() -> Cases:
    """Against our own float32 sum of as many bytes. Only the call is timed."""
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
    leaves = [payload(2**10)] * 100
    yield "100 leaves of 1 KiB", loops(mpijax.allreduce, lambda x: [*map(their_sum, x)], leaves)

    def their_logsumexp(x: Any) -> Any:
        top = mpi4jax.allreduce(x.max(), MPI.MAX)
        return top + jnp.log(their_sum(jnp.exp(x - top).sum()))

    x = np.linspace(0, 1, 64, dtype=np.float32)
    yield (
        "logsumexp of 64",
        loops(lambda x: x - mpijax.logsumexp(x), lambda x: x - their_logsumexp(x), x),
    )


def _on_rows(size: int) -> np.ndarray:
    return np.ones((SIZE, max(size // 4 // SIZE, 1)), np.float32)


def _spread(row: Any) -> Any:
    return jnp.broadcast_to(row, (SIZE, *row.shape))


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
        lambda x: _spread(their_sum(x)[RANK]),
        _on_rows,
    ),
    "shift": (mpijax.shift, lambda x: mpi4jax.sendrecv(x, x, **RING), payload),
    "sendrecv": (
        lambda x: mpijax.sendrecv(x, **RING),
        lambda x: mpi4jax.sendrecv(x, x, **RING),
        payload,
    ),
    "allreduce": (mpijax.allreduce, their_sum, payload),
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


def python() -> Cases:
    x = jnp.ones(2, np.float32)
    yield "one jitted call", pair(from_python, mpijax.jit(mpijax.allreduce), jax.jit(their_sum), x)
    ours = {"mpijax": mpijax.jit(mpijax.allreduce), "mpijax in jax.jit": jax.jit(mpijax.allreduce)}
    yield "mpijax.jit against jax.jit", {name: from_python(f, x) for name, f in ours.items()}
    yield "one eager call", pair(from_python, mpijax.allreduce, their_sum, x)


def compiling() -> Cases:
    def compile_step(call: Any, tree: Any) -> Any:
        return jax.jit(lambda tree: call(tree)).lower(tree).compile()

    leaves = [payload(4 * (1 + i % 7)) for i in range(1000)]
    steps = (
        functools.partial(compile_step, f)
        for f in (mpijax.allreduce, lambda x: [*map(their_sum, x)])
    )
    yield "1,000 leaves", pair(from_python, *steps, leaves)


def vmc() -> Cases:
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "vmc_ising.py"))
    key, spins = mpijax.random.rank_key(jax.random.key(0)), example["SPINS"]
    params = 0.02 * jax.random.normal(
        jax.random.key(1), ((spins + 1) * example["HIDDEN"],), complex
    )
    chains = jax.random.rademacher(key, (example["CHAINS"], spins), float)

    def step(total: Any, params: Any) -> Any:
        samples = example["sample"](params, chains, key, 16).reshape(-1, spins)
        slopes = jax.vmap(jax.grad(example["log_psi"], holomorphic=True), (None, 0))(
            params, samples
        )
        both, count = (slopes, example["local_energy"](params, samples)), len(samples) * SIZE
        slopes, energies = ((x - total(x.sum(0)) / count) / count**0.5 for x in both)
        return params - 1e-6 * example["solve_sr"](slopes, energies, total)

    steps = (functools.partial(step, total) for total in (mpijax.allreduce, their_sum))
    yield "one step of the example", pair(compiled_loop, *steps, params)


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
    "python": python,
    "compiling": compiling,
    "vmc": vmc,
}
