"""Arguments of which only the shape and the dtype matter."""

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
    """Makes a tree that may hold ``ShapeDtypeStruct``s a valid argument of a jitted function."""
    return jax.tree.map(lambda x: Placeholder(x.shape, x.dtype) if is_placeholder(x) else x, tree)


def thaw(tree: PyTree, argument: str) -> PyTree:
    """The tree with zeros, which XLA drops unless they are used, in place of its placeholders."""
    filled = jax.tree.map(
        lambda x: jnp.zeros(x.shape, x.dtype) if is_placeholder(x) else x,
        tree,
        is_leaf=is_placeholder,
    )
    return as_arrays(filled, argument)


def stand_in(leaf: Array) -> Array:
    """The leaf with a new axis of length zero: its shape, batching and derivative, for free.

    The axis comes first, since XLA's compiler walks over all entries of the axes before it.
    """
    return lax.slice_in_dim(lax.expand_dims(leaf, [0]), 0, 0)


def shape_behind(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that a stand-in stands for. ``vmap`` may have put axes before the empty one."""
    empty = shape.index(0)
    return (*shape[:empty], *shape[empty + 1 :])
