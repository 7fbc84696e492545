"""The partial derivatives of the max, min and logaddexp reductions with respect to each operand."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array


def ties(x: Array, extreme: Array) -> Array:
    """Returns 1 where ``x`` equals the maximum or minimum ``extreme``, and 0 elsewhere.

    Two NaNs count as equal. The dtype is at least float32, so that the ties can be counted by a
    sum.
    """
    found = (x == extreme) | (jnp.isnan(x) & jnp.isnan(extreme))
    return found.astype(jnp.promote_types(x.real.dtype, jnp.float32))


def partial_derivatives(
    op: str,
    operands: Sequence[Array],
    results: Sequence[Array],
    count: Callable[[list[Array]], Sequence[Array]],
) -> list[Array]:
    """Returns the elementwise derivative of each result with respect to its operand.

    Operands that tie for a maximum or minimum share the derivative equally, as in JAX. To count the
    ties, ``count`` must sum each of its arrays over everything that the reduction combined.
    """
    pairs = list(zip(operands, results, strict=True))
    # If all operands of logaddexp are -inf, the result is -inf too. Subtract 0 in that case, so
    # that the derivative is 0 rather than NaN.
    if op == "logaddexp":
        return [jnp.exp(x - jnp.where(jnp.isneginf(y.real), 0, y)) for x, y in pairs]
    found = [ties(x, y) for x, y in pairs]
    shares = zip(found, count(found), operands, strict=True)
    return [(f / jnp.maximum(n, 1)).astype(x.dtype) for f, n, x in shares]
