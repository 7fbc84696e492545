"""Adds floating-point numbers and keeps the rounding error, so that long sums lose no terms."""

import jax.numpy as jnp
from jax import Array, lax


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Returns the rounded ``a + b`` and its rounding error, which is zero unless it is finite."""
    value = a + b
    absorbed = value - a
    lost = (a - (value - absorbed)) + (b - absorbed)
    return value, jnp.where(jnp.isfinite(lost), lost, 0)


def add_compensated(value: Array, lost: Array, term: Array) -> tuple[Array, Array]:
    """Adds ``term`` to ``value + lost`` in twice the precision, and returns the new pair.

    The whole derivative goes to the new ``value``.
    """
    value, error = two_sum(value, term)
    value, lost = two_sum(value, lax.stop_gradient(lost + error))
    return value, lax.stop_gradient(lost)
