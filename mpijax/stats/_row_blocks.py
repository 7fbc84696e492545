"""Processes the rows of local arrays in blocks, so that temporary arrays have the size of a block.

``rows`` is always a pytree of arrays with the same first axis. A derivative with respect to such
arrays is as large as they are, so derivatives take all rows at once. The transpose of the loop
would instead add an array of that size for every block.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays.leaves import PyTree, is_inexact
from .._primitive.modes import strict_modes_off
from .._spmd import loops
from .._summaries.merging import no_tangent
from .._summaries.records import tangent_of

# A block has about this many entries, so that it and its temporaries stay in a core's cache.
_ENTRIES = 2**15
# A block of wide rows still has this many, so that a product of matrices is efficient.
_MIN_ROWS = 256


def _length(rows: PyTree) -> int:
    return len(jax.tree.leaves(rows)[0])


def _block_length(rows: PyTree) -> int:
    width = max(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(rows))
    return max(_ENTRIES // max(width, 1), _MIN_ROWS)


def _all_rows(rows: PyTree) -> tuple[PyTree, Array]:
    """Returns the rows as one block, and the mask of the rows that count.

    Empty arrays get a row of zeros that does not count. JAX would treat many results of an empty
    array as constants, and this rank would then miss the collectives of a derivative.
    """
    if length := _length(rows):
        return rows, jnp.ones(length, bool)

    def padded(leaf: Array) -> Array:
        widths = [(0, 1, 0)] + [(0, 0, 0)] * (leaf.ndim - 1)
        return lax.pad(leaf, jnp.zeros((), leaf.dtype), widths)

    return jax.tree.map(padded, rows), jnp.zeros(1, bool)


def fold(update: Callable[[Any, PyTree, Array], Any], carry: Any, rows: PyTree) -> Any:
    """Applies ``carry = update(carry, block, mask)`` to each block. It is not for derivatives.

    The last block overlaps the one before it, so that all blocks have one shape. ``mask`` is False
    for the rows that are repeated.
    """
    length, size = _length(rows), _block_length(rows)
    if length <= size:
        return update(carry, *_all_rows(rows))

    def step(index: Array, carry: Any) -> Any:
        start = jnp.minimum(index * size, length - size)
        block = jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, size), rows)
        return update(carry, block, start + jnp.arange(size) >= index * size)

    return loops.fori_loop(0, -(-length // size), step, carry)


def _zeros_like(shapes: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)


def _sum_at_once(function: Callable[..., Any], rows: PyTree, shared: PyTree) -> PyTree:
    return function(*_all_rows(rows), shared)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def sum_blocks(function: Callable[..., Any], rows: PyTree, shared: PyTree) -> PyTree:
    """Returns the sum of ``function(block, mask, shared)`` over the blocks.

    The function must leave out the rows where ``mask`` is False, and close over no traced value.
    The sum is compensated, so that its rounding error does not grow with the number of blocks.
    """
    if _length(rows) <= _block_length(rows):
        return _sum_at_once(function, rows, shared)

    def add(carry: Any, block: PyTree, mask: Array) -> Any:
        old, excess = carry
        term = jax.tree.map(jnp.subtract, function(block, mask, shared), excess)
        new = jax.tree.map(jnp.add, old, term)
        return new, jax.tree.map(lambda n, o, t: (n - o) - t, new, old, term)

    zeros = _zeros_like(jax.eval_shape(functools.partial(_sum_at_once, function), rows, shared))
    return fold(add, (zeros, zeros), rows)[0]


def _map_at_once(function: Callable[..., Any], rows: PyTree, shared: PyTree) -> PyTree:
    results = function(_all_rows(rows)[0], shared)
    return jax.tree.map(lambda leaf: lax.slice_in_dim(leaf, 0, _length(rows)), results)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def map_blocks(function: Callable[..., Any], rows: PyTree, shared: PyTree) -> PyTree:
    """Returns ``function(rows, shared)``, for a function that treats each row separately."""
    length, size = _length(rows), _block_length(rows)
    if length <= size:
        return _map_at_once(function, rows, shared)

    def write(carry: Any, block: PyTree, _mask: Array) -> Any:
        results, start = carry
        insert = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        results = jax.tree.map(insert, results, function(block, shared))
        return results, jnp.minimum(start + size, length - size)

    return fold(write, (_zeros_like(jax.eval_shape(function, rows, shared)), 0), rows)[0]


def _define_derivative(in_blocks: Any, at_once: Callable[..., Any]) -> None:
    def jvp(function: Callable[..., Any], primals: Any, tangents: Any) -> tuple[Any, Any]:
        with strict_modes_off():
            results = in_blocks(function, *primals)
            dots = tangent_of(lambda pair: at_once(function, *pair), primals, tangents)
        return results, jax.tree.map(
            lambda result, dot: dot if is_inexact(result) else no_tangent(result), results, dots
        )

    in_blocks.defjvp(jvp, symbolic_zeros=True)


_define_derivative(sum_blocks, _sum_at_once)
_define_derivative(map_blocks, _map_at_once)
