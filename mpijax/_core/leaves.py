"""Turns pytrees into the plain arrays that the handlers take, and back."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import valid_jaxtype

PyTree = Any


def check_arrays(tree: PyTree, argument: str) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not valid_jaxtype(leaf) or isinstance(leaf, jax.ShapeDtypeStruct):
            raise TypeError(
                f"mpijax: {argument}{jax.tree_util.keystr(path)} is of type {type(leaf).__name__}; "
                "pass JAX or NumPy arrays of numbers, or Python scalars"
            ) from None


def as_arrays(tree: PyTree, argument: str = "x") -> PyTree:
    """The tree with a JAX array at each leaf."""
    if all(isinstance(leaf, Array) for leaf in jax.tree.leaves(tree)):
        return tree
    check_arrays(tree, argument)
    return jax.tree.map(jnp.asarray, tree)


def label(path: Any) -> str:
    # An address in a key's repr would differ between ranks.
    return re.sub(r" at 0x[0-9a-f]+", "", jax.tree_util.keystr(path))


def is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def is_inexact(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def _wire_dtype(dtype: Any) -> Any:
    """XLA may pack elements of less than a byte, so they travel in a type that holds them all."""
    if dtype == jnp.bool_ or jax.dtypes.itemsize_bits(dtype) >= 8:
        return dtype
    return jnp.dtype(jnp.int8 if jnp.issubdtype(dtype, jnp.integer) else jnp.bfloat16)


class Leaves:
    """The leaves of a pytree of arrays, as they travel."""

    def __init__(self, tree: PyTree) -> None:
        with_paths, self._structure = jax.tree.flatten_with_path(tree)
        self.arrays: list[Array] = []
        self._decoders: list[Callable[[Array], Array] | None] = []
        labels = []
        for path, leaf in with_paths:
            array, decoder = self._encode(leaf)
            self.arrays.append(array)
            self._decoders.append(decoder)
            labels.append(f"{label(path)} {leaf.dtype} as".strip() if decoder else label(path))
        self.labels = tuple(labels)

    @staticmethod
    def _encode(leaf: Array) -> tuple[Array, Callable[[Array], Array] | None]:
        if is_key(leaf):
            impl = jax.random.key_impl(leaf)
            return jax.random.key_data(leaf), lambda data: jax.random.wrap_key_data(data, impl=impl)
        if (wire := _wire_dtype(leaf.dtype)) != leaf.dtype:
            return leaf.astype(wire), lambda array: array.astype(leaf.dtype)
        return leaf, None

    def rebuild(self, arrays: Sequence[Array]) -> PyTree:
        pairs = zip(self._decoders, arrays, strict=True)
        return jax.tree.unflatten(
            self._structure, [decode(a) if decode else a for decode, a in pairs]
        )
