"""Solves a Poisson problem by a sharded FFT.

This is a plain JAX program that does not import mpijax. ``mpijax-run`` makes the MPI ranks its
processes, and carries its collectives:

    mpiexec -n 2 mpijax-run examples/sharded.py
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

SLABS = PartitionSpec("slabs")


def transform(slab: Array, fft: Callable[..., Array], split: int, join: int) -> Array:
    """Computes a 3-D FFT of an array that is sharded along the axis ``join``.

    The two local axes are transformed first. An all-to-all then shards the array along ``split``
    instead, which makes the third axis local so that it can be transformed too.
    """
    slab = fft(slab, axes=(split, 2))
    slab = jax.lax.all_to_all(slab, "slabs", split, join, tiled=True)
    return fft(slab, axes=(join,))


def solve(source: Array, mesh: Mesh) -> Array:
    """Solves -∇²u = ``source`` on [0, 2π)³, for the periodic u whose mean is zero."""
    across = PartitionSpec(None, "slabs")
    forward = jax.shard_map(
        lambda slab: transform(slab, jnp.fft.fftn, 1, 0),
        mesh=mesh,
        in_specs=SLABS,
        out_specs=across,
    )
    backward = jax.shard_map(
        lambda slab: transform(slab, jnp.fft.ifftn, 0, 1),
        mesh=mesh,
        in_specs=across,
        out_specs=SLABS,
    )
    k = jnp.fft.fftfreq(len(source), 1 / len(source)) ** 2
    squares = k[:, None, None] + k[:, None] + k
    return backward(forward(source) / jnp.where(squares == 0, jnp.inf, squares)).real


def wave(mesh: Mesh, points: int) -> Array:
    """Returns a sharded eigenfunction of the negative Laplacian, whose eigenvalue is 14."""

    def make() -> Array:
        x = jnp.linspace(0, 2 * np.pi, points, endpoint=False)
        return jnp.sin(x)[:, None, None] * jnp.cos(2 * x)[:, None] * jnp.sin(3 * x)

    return jax.jit(make, out_shardings=NamedSharding(mesh, SLABS))()


def main() -> None:
    mesh = Mesh(jax.devices(), "slabs")
    exact = wave(mesh, 16 * mesh.size)
    error = jax.jit(lambda u: abs(solve(14 * u, mesh) - u).max())(exact)
    if jax.process_index() == 0:
        print(f"{jax.process_count()} processes, largest error {float(error):.1e}")


if __name__ == "__main__":
    main()
