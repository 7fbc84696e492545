"""Recovers the initial state of a 2-D diffusion from its final state.

Each rank holds a block of the plate. Gradient descent differentiates through the halo exchanges
between the blocks:

    mpiexec -n 2 python examples/heat_inverse.py --plot heat.png
"""

import argparse
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import mpijax

jax.config.update("jax_enable_x64", True)

CELLS = 48  # The plate has this many cells along each side, and its edges are held at zero.
STEPS = 20
RATE = 0.2

GRID = mpijax.Grid(2)


def diffuse(start: Array, exchange: Callable[[Array], Array] = GRID.exchange) -> Array:
    """Advances this rank's block by ``STEPS`` explicit time steps of the heat equation."""

    def step(u: Array, _: None) -> tuple[Array, None]:
        p = exchange(jnp.pad(u, 1))
        # Shifted slices would compute the same sum, but XLA's code for their gradient is far
        # slower.
        around = sum(jnp.roll(p, shift, axis) for shift in (1, -1) for axis in (0, 1))
        return u + RATE * (around - 4 * p)[1:-1, 1:-1], None

    return jax.lax.scan(step, start, length=STEPS)[0]


def misfit(guess: Array, observed: Array) -> Array:
    return mpijax.sum((diffuse(guess) - observed) ** 2) / 2


# Each rank holds a different block of the guess, so the argument is not replicated.
gradient = jax.jit(mpijax.grad(misfit, replicated=False))


@jax.jit
def recover(observed: Array) -> Array:
    """Returns this rank's block of the initial state, found by gradient descent with momentum."""

    def descend(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        guess, velocity = state
        velocity = 0.9 * velocity - gradient(guess, observed)
        return guess + velocity, velocity

    return jax.lax.fori_loop(0, 1000, descend, (0 * observed, 0 * observed))[0]


def one_process_gradient(guess: Array, observed: Array) -> Array:
    """Computes the gradient for the whole plate without communication, as a reference."""

    def whole_misfit(guess: Array) -> Array:
        return ((diffuse(guess, lambda u: u) - observed) ** 2).sum() / 2

    return jax.grad(whole_misfit)(guess)


def plot(fields: dict[str, Array], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3), layout="constrained")
    for axes, (title, field) in zip(figure.subplots(1, 3), fields.items(), strict=True):
        axes.imshow(field, vmin=0, vmax=1, cmap="inferno")
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", metavar="FILE", help="draw the three states (needs matplotlib)")
    args = parser.parse_args()

    y, x = np.mgrid[:CELLS, :CELLS]
    truth = sum(
        np.exp(-((y - a) ** 2 + (x - b) ** 2) / 16) for a, b in [(24, 15), (18, 30), (29, 33)]
    )
    observed = diffuse(truth[GRID.slices(truth.shape)])
    blocks = observed, recover(observed), gradient(observed, observed)
    observed, recovered, slope = GRID.gather(blocks, truth.shape)
    if mpijax.rank() == 0:
        difference = abs(slope - one_process_gradient(observed, observed)).max()
        print(f"gradient differs from one process's by {difference:.1e}")
        error = np.linalg.norm(recovered - truth) / np.linalg.norm(truth)
        print(f"recovered the initial state with relative error {error:.1e}")
        if args.plot:
            plot({"initial": truth, "observed": observed, "recovered": recovered}, args.plot)


if __name__ == "__main__":
    main()
