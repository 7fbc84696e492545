"""Solves a Poisson problem by conjugate gradients, and differentiates through the solve.

Each rank holds a block of the square, whose edges are held at zero:

    mpiexec -n 2 python examples/poisson.py
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import mpijax
from mpijax import linalg

jax.config.update("jax_enable_x64", True)

SHAPE = (48, 48)
GRID = mpijax.Grid(2)


def laplacian(u: Array) -> Array:
    """Applies the negative Laplacian, which is positive definite, to this rank's block."""
    p = GRID.exchange(jnp.pad(u, 1))
    return 4 * u - p[:-2, 1:-1] - p[2:, 1:-1] - p[1:-1, :-2] - p[1:-1, 2:]


def energy(charge: Array) -> tuple[Array, tuple[Array, linalg.SolveInfo]]:
    """Returns the electrostatic energy, and also the potential and the solver's info."""
    potential, info = linalg.cg(laplacian, charge, tol=1e-11)
    return linalg.vdot(charge, potential) / 2, (potential, info)


def by_sine_transform(charge: np.ndarray) -> np.ndarray:
    """Computes the exact potential in one process, as a reference."""
    n = len(charge)
    angles = np.pi * np.arange(1, n + 1) / (n + 1)
    modes = np.sin(np.outer(np.arange(1, n + 1), angles)) * np.sqrt(2 / (n + 1))
    values = 2 - 2 * np.cos(angles)
    return modes @ (modes @ charge @ modes / (values[:, None] + values)) @ modes


def main() -> None:
    charge = np.random.default_rng(0).normal(size=SHAPE)
    solve = jax.jit(mpijax.grad(energy, replicated=False, has_aux=True))
    slope, (potential, info) = solve(charge[GRID.slices(SHAPE)])
    slope, potential = GRID.gather((slope, potential), SHAPE)
    if mpijax.rank() == 0:
        print(f"converged: {info.converged}, after {info.iterations} iterations")
        # The gradient of the energy with respect to the charge equals the potential.
        exact = by_sine_transform(charge)
        print(f"potential differs from the exact one by {abs(potential - exact).max():.1e}")
        print(f"gradient differs from the exact one by {abs(slope - exact).max():.1e}")


if __name__ == "__main__":
    main()
