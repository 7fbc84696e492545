"""Halo exchanges and whole solvers, beside the same programs on mpi4jax, on strips of a torus."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from cases import RANK, RING, Cases, pair, their_sum
from jax import Array, lax
from peers import mpi4jax
from timing import WORLD, compiled_loop

import mpijax

BACK = {"dest": RING["source"], "source": RING["dest"]}


@functools.cache
def grid() -> mpijax.Grid:
    return mpijax.Grid((WORLD.size, 1), periodic=True)


def their_exchange(u: Array) -> Array:
    above = mpi4jax.sendrecv(u[-2], u[0], **RING)
    below = mpi4jax.sendrecv(u[1], u[-1], **BACK)
    u = u.at[0].set(above).at[-1].set(below)
    return u.at[:, 0].set(u[:, -2]).at[:, -1].set(u[:, 1])


def laplacian(exchange: Callable[[Array], Array], u: Array) -> Array:
    p = exchange(jnp.pad(u, 1))
    return 4 * u - p[:-2, 1:-1] - p[2:, 1:-1] - p[1:-1, :-2] - p[1:-1, 2:]


def checked_pair(ours: Any, theirs: Any, state: Any) -> Any:
    if mpi4jax:
        found, expected = (jax.block_until_ready(jax.jit(f)(state)) for f in (ours, theirs))
        np.testing.assert_allclose(found, expected, atol=1e-6)
    return pair(compiled_loop, ours, theirs, state)


def block(cells: int) -> np.ndarray:
    return np.random.default_rng(RANK).normal(size=(cells, cells))


def halos() -> Cases:
    for cells in (34, 2050):
        fields = [block(cells)] * 3
        runners = checked_pair(grid().exchange, lambda x: [*map(their_exchange, x)], fields)
        yield f"three fields of {cells} × {cells}", runners


def their_cg(operator: Callable[[Array], Array], b: Array, iterations: int) -> Array:
    def step(_: Any, state: Any) -> Any:
        x, r, p, square = state
        image = operator(p)
        alpha = square / their_sum(jnp.sum(p * image))
        r = r - alpha * image
        new = their_sum(jnp.sum(r * r))
        return x + alpha * p, r, r + new / square * p, new

    return lax.fori_loop(0, iterations, step, (0 * b, b, b, their_sum(jnp.sum(b * b))))[0]


def solvers() -> Cases:
    def heat(exchange: Callable[[Array], Array], u: Array) -> Array:
        return u - 0.2 * laplacian(exchange, u)

    def screened(exchange: Callable[[Array], Array], u: Array) -> Array:
        return laplacian(exchange, u) + 0.01 * u

    def our_solve(b: Array) -> Array:
        operator = functools.partial(screened, grid().exchange)
        return jnp.sin(b + mpijax.linalg.cg(operator, b, tol=0.0, maxiter=100)[0])

    def their_solve(b: Array) -> Array:
        return jnp.sin(b + their_cg(functools.partial(screened, their_exchange), b, 100))

    for cells in (16, 32, 64):
        steps = (functools.partial(heat, f) for f in (grid().exchange, their_exchange))
        yield f"a heat step, {cells} × {cells}", checked_pair(*steps, block(cells))
        yield (
            f"100 iterations of cg, {cells} × {cells}",
            checked_pair(our_solve, their_solve, block(cells)),
        )
