"""JAX's loops, for code that may run inside a ``shard_map`` with ``check_vma`` on.

There, a loop's carry must vary along the same mesh axes before and after the body. Those axes
depend on the caller's arrays, so these loops find them by tracing the body, and cast the carry.
Everywhere else, they are JAX's own loops.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from .axes import as_varying, checks_varying_axes, varying_axes, varying_like


def _widest(carry: Any, next_carry: Callable[[Any], Any]) -> Any:
    """Casts ``carry`` until ``next_carry``, which returns abstract values, adds no more axes."""
    while True:
        axes = [varying_axes(leaf) for leaf in jax.tree.leaves(carry)]
        carry = varying_like(carry, next_carry(carry))
        if axes == [varying_axes(leaf) for leaf in jax.tree.leaves(carry)]:
            return carry


def while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], carry: Any) -> Any:
    if not checks_varying_axes():
        return lax.while_loop(condition, body, carry)
    step = jax.jit(body, inline=True)  # The loop then reuses the last trace of the body.
    carry = _widest(carry, lambda old: jax.eval_shape(step, old))
    return lax.while_loop(condition, lambda old: varying_like(step(old), old), carry)


def fori_loop(lower: Any, upper: Any, body: Callable[[Any, Any], Any], carry: Any) -> Any:
    if not checks_varying_axes():
        return lax.fori_loop(lower, upper, body, carry)
    step, lower = jax.jit(body, inline=True), as_varying(lower, varying_axes(upper))
    carry = _widest(carry, lambda old: jax.eval_shape(step, lower, old))
    return lax.fori_loop(lower, upper, lambda i, old: varying_like(step(i, old), old), carry)


def scan(body: Callable[[Any, Any], Any], carry: Any, rows: Any) -> Any:
    """Like ``lax.scan``, for a ``body`` that returns only the carry, as this function does."""
    if checks_varying_axes():
        body, first = jax.jit(body, inline=True), jax.tree.map(lambda leaf: leaf[0], rows)
        carry = _widest(carry, lambda old: jax.eval_shape(body, old, first))
    return lax.scan(lambda old, row: (varying_like(body(old, row), old), None), carry, rows)[0]
