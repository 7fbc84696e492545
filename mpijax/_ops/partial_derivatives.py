"""The derivatives of max, min and logaddexp by one of their operands."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array


def ties(x: Array, extreme: Array) -> Array:
    """1 where ``x`` is the maximum or minimum, else 0, in a type that can count."""
    found = (x == extreme) | (jnp.isnan(x) & jnp.isnan(extreme))
    return found.astype(jnp.promote_types(x.real.dtype, jnp.float32))


def partial_derivatives(
    op: str,
    operands: Sequence[Array],
    results: Sequence[Array],
    count: Callable[[list[Array]], Sequence[Array]],
) -> list[Array]:
    """Ties share equally, so ``count`` must add up its arrays over all that was reduced."""
    pairs = list(zip(operands, results, strict=True))
    if op == "logaddexp":  # with no weight anywhere the slope is 0, not NaN
        return [jnp.exp(x - jnp.where(jnp.isneginf(y.real), 0, y)) for x, y in pairs]
    found = [ties(x, y) for x, y in pairs]
    shares = zip(found, count(found), operands, strict=True)
    return [(f / jnp.maximum(n, 1)).astype(x.dtype) for f, n, x in shares]
