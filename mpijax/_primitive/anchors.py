"""Why no rank drops out of a backward pass.

Each rank traces and differentiates its own program. JAX leaves a call out of a derivative, or out
of a batch, wherever its operands do not depend on the input. If that happens on one rank only, the
others wait for a call that never comes. It could happen in four ways, and each is closed:

1. A rank ignores a result. Every call has an effect, so JAX keeps it and its transpose.
2. A rank's tangents or cotangents are known to be zero. ``Operation`` sends them all the same.
3. A rank has no samples, or is not the root, and ``jax.numpy`` turns its empty array into a
   constant. ``tie`` and ``zeros_tied_to`` restore the dependence on that array.
4. A rank's tangents are constants, so it would stay out when the derivative is differentiated in
   turn. The call that carries tangents therefore takes one more operand, ``anchor_of`` the values.

All of these arrays are empty, so XLA removes them and they cost nothing at run time.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays.leaves import PyTree, is_inexact


def empties_in(tree: PyTree) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if jnp.size(leaf) == 0]


def tie(arrays: Sequence[Array], empties: Sequence[Array]) -> list[Array]:
    """The same values, the first of which now depends on the empty arrays."""
    tied = list(arrays)
    for empty in empties if tied else ():
        tied[0] = tied[0] + jnp.sum(empty).real.astype(tied[0].dtype)
    return tied


def zeros_tied_to(empty: Array, shape: tuple[int, ...]) -> Array:
    if not is_inexact(empty):
        return jnp.zeros_like(empty, shape=shape)
    zero = lax.full_like(empty, 0, shape=())
    return lax.pad(empty.ravel(), zero, [(0, math.prod(shape), 0)]).reshape(shape)


def anchor_of(values: Sequence[Array]) -> list[Array]:
    """One empty array that depends on all the values, or none if there are none."""
    empties = [lax.slice(x.ravel(), [0], [0]).real.astype(jnp.float32) for x in values]
    return [lax.concatenate(empties, 0)] if empties else []
