"""Handles arguments of which only the shape and the dtype matter, such as ``like`` in ``recv``.

A ``Placeholder`` carries a ``jax.ShapeDtypeStruct`` into a jitted function. A stand-in is an empty
array that carries a shape and a dtype into a primitive.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .leaves import PyTree, as_arrays


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Placeholder:
    """A shape and a dtype that pass through ``jax.jit`` as static data."""

    shape: tuple[int, ...]
    dtype: Any


def is_placeholder(value: Any) -> bool:
    return isinstance(value, Placeholder | jax.ShapeDtypeStruct)


def freeze(tree: PyTree) -> PyTree:
    """Replaces each ``ShapeDtypeStruct`` with a ``Placeholder``, which ``jax.jit`` accepts."""
    return jax.tree.map(lambda x: Placeholder(x.shape, x.dtype) if is_placeholder(x) else x, tree)


def thaw(tree: PyTree, argument: str) -> PyTree:
    """Replaces each placeholder with zeros, and converts the other leaves to JAX arrays.

    The zeros cost nothing unless their values are used, because XLA removes unused arrays.
    """
    filled = jax.tree.map(
        lambda x: jnp.zeros(x.shape, x.dtype) if is_placeholder(x) else x,
        tree,
        is_leaf=is_placeholder,
    )
    return as_arrays(filled, argument)


def stand_in(leaf: Array) -> Array:
    """Returns an empty array of shape ``(0, *leaf.shape)``, which stands in for ``leaf``.

    The stand-in holds no data, but is batched and differentiated whenever the leaf is. The empty
    axis comes first, because XLA's compiler iterates over all entries of the axes before it.
    """
    return lax.slice_in_dim(lax.expand_dims(leaf, [0]), 0, 0)


def shape_behind(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the shape of the leaf that a stand-in of ``shape`` represents.

    The empty axis is searched for, because ``vmap`` may have put batch axes in front of it.
    """
    empty = shape.index(0)
    return (*shape[:empty], *shape[empty + 1 :])
