"""Trains a small complex-valued network with Optax, with the data split over the ranks.

Each rank holds a different part of the data. The trained parameters match those of a single process
that holds all the data:

    mpiexec -n 2 python examples/data_parallel.py
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array

import mpijax

jax.config.update("jax_enable_x64", True)

Params = dict[str, Array]


def errors(params: Params, x: Array) -> Array:
    """Returns the network's squared error in predicting exp(x₀ x₁), for each row of ``x``."""
    hidden = x @ params["w"] + params["b"]
    gap = (hidden / jnp.sqrt(1 + hidden * hidden.conj())) @ params["v"] - jnp.exp(x[:, 0] * x[:, 1])
    return gap.real**2 + gap.imag**2


def train(value_and_grad: Callable, params: Params, x: Array) -> tuple[Params, Array]:
    optimiser = optax.adam(0.02)

    def step(state: tuple, _: None) -> tuple[tuple, Array]:
        params, moments = state
        loss, grads = value_and_grad(params, x)
        # For complex parameters, gradient descent needs the conjugate of JAX's gradient.
        updates, moments = optimiser.update(jax.tree.map(jnp.conj, grads), moments)
        return (optax.apply_updates(params, updates), moments), loss

    (params, _), losses = jax.lax.scan(step, (params, optimiser.init(params)), length=300)
    return params, losses


def main() -> None:
    shapes = {"w": (2, 16), "b": (16,), "v": (16,), "x": (301, 2)}
    keys = jax.random.split(jax.random.key(0), len(shapes))
    start = {
        name: 0.5 * jax.random.normal(key, shapes[name], complex)
        for name, key in zip(shapes, keys, strict=True)
    }
    x = start.pop("x")

    # The loss is the mean over the rows of all ranks. With replicated=True, every rank receives the
    # whole gradient with respect to the parameters, which are the same on all ranks.
    spread = mpijax.value_and_grad(lambda p, x: mpijax.mean(errors(p, x)), replicated=True)
    params, losses = train(spread, start, x[mpijax.rank() :: mpijax.size()])
    if mpijax.rank() == 0:
        alone, _ = train(jax.value_and_grad(lambda p, x: errors(p, x).mean()), start, x)
        difference = max(abs(params[name] - alone[name]).max() for name in params)
        print(f"loss {losses[0]:.3f} -> {losses[-1]:.4f}")
        print(f"parameters differ from one process's by {difference:.1e}")


if __name__ == "__main__":
    main()
