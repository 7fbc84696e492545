"""Adds artificial data dependencies, so that no rank leaves a call out of a derivative.

Each rank traces and differentiates its own program. JAX leaves a call out of a derivative, or out
of a batch, wherever the call's operands do not depend on the input. If that happens on only one
rank, the other ranks wait for a call that never comes.

Two terms describe the remedy. To *tie* an array to an empty array is to make the first depend on
the second without changing its value. An *anchor* is an empty array that depends on some values. A
call takes it as an extra operand, so that JAX sees the call as depending on those values.

A rank could leave out a call in four ways, and each is prevented:

1. The rank ignores a result. Every call has an effect, so JAX keeps the call and its transpose.
2. The rank's tangents or cotangents are known to be zero. ``Operation`` sends the zeros anyway.
3. The rank's array is empty, because it has no samples or is not the root of a gather. Many
   ``jax.numpy`` functions return a constant for an empty array, and JAX would not differentiate a
   call on that constant. ``tie`` and ``zeros_tied_to`` make the result depend on the array again.
4. In a second derivative, the tangents of the first derivative may be constants on this rank
   alone, and JAX would not differentiate the call that carries those tangents. That call therefore
   takes ``anchor_of`` the primal values, which depend on the input on every rank.

All these extra arrays are empty, so XLA removes them and they cost nothing at run time.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays.leaves import PyTree, is_inexact


def empties_in(tree: PyTree) -> list[Array]:
    """Returns the leaves that have no elements."""
    return [leaf for leaf in jax.tree.leaves(tree) if jnp.size(leaf) == 0]


def tie(arrays: Sequence[Array], empties: Sequence[Array]) -> list[Array]:
    """Returns the same values, with the first array now depending on all the empty arrays."""
    tied = list(arrays)
    for empty in empties if tied else ():
        tied[0] = tied[0] + jnp.sum(empty).real.astype(tied[0].dtype)
    return tied


def zeros_tied_to(empty: Array, shape: tuple[int, ...]) -> Array:
    """Returns zeros with the dtype of ``empty``, which depend on it if they have derivatives."""
    if not is_inexact(empty):
        return jnp.zeros_like(empty, shape=shape)
    zero = lax.full_like(empty, 0, shape=())
    return lax.pad(empty.ravel(), zero, [(0, math.prod(shape), 0)]).reshape(shape)


def anchor_of(values: Sequence[Array]) -> list[Array]:
    """Returns a list of one empty array that depends on all the values, or [] without values."""
    empties = [lax.slice(x.ravel(), [0], [0]).real.astype(jnp.float32) for x in values]
    return [lax.concatenate(empties, 0)] if empties else []
