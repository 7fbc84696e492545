"""Arrays whose values do not matter: placeholders going in, and zeros coming out."""

import dataclasses
import functools
import math
import mmap
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .dispatch import Function, in_eager_call
from .jax_internals import is_eager
from .leaves import PyTree, as_arrays, is_inexact, is_key

_WORTH_MAPPING = 1 << 20  # bytes


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Blank:
    """A shape and a dtype that pass through ``jax.jit`` as static data."""

    shape: tuple[int, ...]
    dtype: Any


def _is_blank(value: Any) -> bool:
    return isinstance(value, Blank | jax.ShapeDtypeStruct)


def freeze(tree: PyTree) -> PyTree:
    """Makes a tree that may hold ``ShapeDtypeStruct``s a valid argument of a jitted function."""
    return jax.tree.map(lambda x: Blank(x.shape, x.dtype) if _is_blank(x) else x, tree)


def thaw(tree: PyTree, argument: str) -> PyTree:
    """The tree with zeros, which XLA drops unless they are used, in place of its blanks."""
    filled = jax.tree.map(
        lambda x: jnp.zeros(x.shape, x.dtype) if _is_blank(x) else x, tree, is_leaf=_is_blank
    )
    return as_arrays(filled, argument)


def stand_in(leaf: Array) -> Array:
    """The leaf with a last axis of length zero: its shape, batching and derivative, for free."""
    return lax.slice_in_dim(lax.expand_dims(leaf, [jnp.ndim(leaf)]), 0, 0, axis=-1)


def zeros_from(empty: Array, shape: tuple[int, ...]) -> Array | Blank:
    """Zeros that depend on ``empty``, so that this rank stays in the backward pass."""
    size = math.prod(shape)
    mappable = in_eager_call() and jax.default_backend() == "cpu" and not is_key(empty)
    if mappable and size * empty.dtype.itemsize >= _WORTH_MAPPING:
        return Blank(shape, empty.dtype)
    if not is_inexact(empty):
        return jnp.zeros_like(empty, shape=shape)
    return lax.pad(empty.ravel(), lax.full_like(empty, 0, shape=()), [(0, size, 0)]).reshape(shape)


def _untouched_zeros(blank: Any) -> Any:
    if not isinstance(blank, Blank):
        return blank
    pages = mmap.mmap(-1, math.prod(blank.shape) * blank.dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return jax.device_put(np.frombuffer(pages, blank.dtype).reshape(blank.shape), may_alias=True)


def with_lazy_zeros(function: Function) -> Function:
    """Gives the large zeros of an eager call as pages that cost nothing until they are used."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        return jax.tree.map(_untouched_zeros, result, is_leaf=_is_blank) if is_eager() else result

    return cast(Function, call)
