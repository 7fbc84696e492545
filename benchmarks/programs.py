"""The whole programs that run.py times, on mpijax and on mpi4jax.

Each program's result is checked before the program is timed.
"""

import functools
import runpy
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from baselines import mpi4jax
from cases import RANK, RING, SIZE, Cases, Runners, mpi4jax_sum, pair
from jax import Array, lax
from timing import WORLD, compiled_loop

import mpijax

Function = Callable[[Array], Array]

ITERATIONS = 100
BACK = {"dest": RING["source"], "source": RING["dest"]}


@functools.cache
def grid() -> mpijax.Grid:
    return mpijax.Grid((WORLD.size, 1), periodic=True)


def mpi4jax_exchange(u: Array) -> Array:
    """Fills the ghost cells of a periodic block with mpi4jax. Only the first axis is split."""
    above = mpi4jax.sendrecv(u[-2], u[0], **RING)
    below = mpi4jax.sendrecv(u[1], u[-1], **BACK)
    u = u.at[0].set(above).at[-1].set(below)
    return u.at[:, 0].set(u[:, -2]).at[:, -1].set(u[:, 1])


def laplacian(exchange: Function, u: Array) -> Array:
    p = exchange(jnp.pad(u, 1))
    return 4 * u - p[:-2, 1:-1] - p[2:, 1:-1] - p[1:-1, :-2] - p[1:-1, 2:]


def wrap(u: Array) -> Array:
    """Fills the ghost cells of a process that holds the whole periodic grid."""
    u = u.at[0].set(u[-2]).at[-1].set(u[1])
    return u.at[:, 0].set(u[:, -2]).at[:, -1].set(u[:, 1])


def block(cells: int, rank: int = RANK) -> np.ndarray:
    return np.random.default_rng(rank).normal(size=(cells, cells))


def halos() -> Cases:
    for cells in (34, 2050):
        fields = [block(cells)] * 3
        bodies = grid().exchange, lambda x: [*map(mpi4jax_exchange, x)]
        if mpi4jax:
            np.testing.assert_array_equal(*(jax.device_get(jax.jit(f)(fields)) for f in bodies))
        yield f"three fields of {cells} × {cells}", pair(compiled_loop, *bodies, fields)


def plain_cg(total: Function, operator: Function, b: Array) -> Array:
    """Runs textbook conjugate gradients. ``total`` sums a scalar over the ranks."""

    def step(_: Any, state: Any) -> Any:
        x, r, p, square = state
        image = operator(p)
        alpha = square / total(jnp.sum(p * image))
        r = r - alpha * image
        new = total(jnp.sum(r * r))
        return x + alpha * p, r, r + new / square * p, new

    def solve(_: Any, b: Array) -> Array:
        return lax.fori_loop(0, ITERATIONS, step, (0 * b, b, b, total(jnp.sum(b * b))))[0]

    return lax.custom_linear_solve(operator, b, solve, symmetric=True)


def our_cg(operator: Function, b: Array) -> Array:
    return mpijax.linalg.cg(operator, b, tol=0.0, maxiter=ITERATIONS)[0]


def heat_descent(exchange: Function, _: Any, guess: Array) -> Array:
    """Takes a step as in examples/heat_inverse.py: the gradient of a misfit after 20 time steps."""

    def step(u: Array, _: None) -> tuple[Array, None]:
        p = exchange(jnp.pad(u, 1))
        around = sum(jnp.roll(p, shift, axis) for shift in (1, -1) for axis in (0, 1))
        return u + 0.2 * (around - 4 * p)[1:-1, 1:-1], None

    def misfit(u: Array) -> Array:
        return jnp.sum((lax.scan(step, u, length=20)[0] - 1) ** 2)

    return guess - 0.1 * jax.grad(misfit)(guess)


def poisson_descent(exchange: Function, cg: Any, charge: Array) -> Array:
    """Takes a step as in examples/poisson.py: one solve, and a second solve for the gradient."""

    def energy(charge: Array) -> Array:
        return jnp.sum(jnp.cos(cg(lambda u: laplacian(exchange, u) + 0.01 * u, charge)))

    return charge + 1e-6 * jax.grad(energy)(charge)


def checked(bodies: dict[str, Function], state: Array, expected: Array) -> Runners:
    """Checks that each body maps ``state`` to ``expected``, and returns a runner for each body."""
    for body in bodies.values():
        np.testing.assert_allclose(jax.jit(body)(state) - state, expected - state, atol=1e-9)
    return {name: compiled_loop(body, state) for name, body in bodies.items()}


def solvers() -> Cases:
    """Yields the heat and Poisson programs at three block sizes.

    Each case also runs one rank's block without messages, which shows the share of communication.
    """
    for name, program in [("heat", heat_descent), ("Poisson", poisson_descent)]:
        alone = functools.partial(program, wrap, functools.partial(plain_cg, lambda x: x))
        for cells in (16, 32, 64):
            theirs = functools.partial(
                program, mpi4jax_exchange, functools.partial(plain_cg, mpi4jax_sum)
            )
            whole = jax.jit(alone)(np.concatenate([block(cells, rank) for rank in range(SIZE)]))
            runners = checked(
                pair(
                    lambda body: body, functools.partial(program, grid().exchange, our_cg), theirs
                ),
                block(cells),
                np.split(whole, SIZE)[RANK],
            )
            yield (
                f"{name}, {cells} × {cells}",
                runners | {"no messages": compiled_loop(alone, block(cells))},
            )


def vmc() -> Cases:
    """Compares a step of examples/vmc_ising.py with the same step written with mpi4jax."""
    path = Path(__file__).parents[1] / "examples" / "vmc_ising.py"
    example = types.SimpleNamespace(**runpy.run_path(str(path)))
    key, spins = jax.random.key(0), example.SPINS
    params = 0.02 * jax.random.normal(key, ((spins + 1) * example.HIDDEN,), complex)
    chains = jax.random.rademacher(key, (example.CHAINS, spins), float)

    def sample(params: Array) -> Array:
        return example.sample(params, chains, mpijax.random.rank_key(key), 16).reshape(-1, spins)

    def by_hand(total: Function, count: int, params: Array, samples: Array) -> Array:
        slopes = jax.vmap(jax.grad(example.log_psi, holomorphic=True), (None, 0))(params, samples)
        a, b = (
            x - total(x.sum(0)) / count for x in (slopes, example.local_energy(params, samples))
        )
        metric = total(a.conj().T @ a) + example.SHIFT * count * jnp.eye(len(params))
        update = jax.scipy.linalg.solve(metric, total(b @ a.conj()), assume_a="pos")
        return params - example.STEP_SIZE * update

    all_samples = np.concatenate(WORLD.allgather(np.asarray(sample(params))))
    bodies = pair(
        lambda body: body,
        lambda params: example.step(params, chains, key, "sr", 16)[0],
        lambda params: by_hand(mpi4jax_sum, len(all_samples), params, sample(params)),
    )
    expected = by_hand(lambda x: x, len(all_samples), params, all_samples)
    yield "one step of the example", checked(bodies, params, expected)
