"""Turns pytrees into the plain arrays that the handlers take, and back."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import valid_jaxtype

PyTree = Any

NUMPY = (np.ndarray, np.generic)


def check_integers_fit(tree: PyTree, argument: str) -> None:
    """Without x64, JAX would keep only the low 32 bits of NumPy's 64-bit integers."""
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, NUMPY) and leaf.dtype.char in "lLqQ" and leaf.size:
            limits = np.iinfo(jax.dtypes.canonicalize_dtype(leaf.dtype))
            if limits.bits < 64 and not limits.min <= leaf.min() <= leaf.max() <= limits.max:
                raise OverflowError(
                    f"mpijax: {argument} holds integers that do not fit {limits.dtype}; enable "
                    "jax_enable_x64"
                )


def check_arrays(tree: PyTree, argument: str) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not valid_jaxtype(leaf) or isinstance(leaf, jax.ShapeDtypeStruct):
            raise TypeError(
                f"mpijax: {argument}{jax.tree_util.keystr(path)} is of type {type(leaf).__name__}; "
                "pass JAX or NumPy arrays of numbers, or Python scalars. Other objects go by "
                "mpijax.bcast_object, allgather_object or gather_object."
            ) from None


def as_arrays(tree: PyTree, argument: str = "x") -> PyTree:
    """The tree with a JAX array at each leaf."""
    if all(isinstance(leaf, Array) for leaf in jax.tree.leaves(tree)):
        return tree
    check_arrays(tree, argument)
    check_integers_fit(tree, argument)
    return jax.tree.map(jnp.asarray, tree)


def label(path: Any) -> str:
    # An address in a key's repr would differ between ranks.
    return re.sub(r" at 0x[0-9a-f]+", "", jax.tree_util.keystr(path))


def is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def is_inexact(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def float_dtype(dtype: Any) -> Any:
    """The dtype of ``jnp.mean``'s result."""
    if jnp.issubdtype(dtype, jnp.inexact):
        return jnp.dtype(dtype)
    return jnp.dtype(jnp.float64 if jnp.dtype(dtype).itemsize == 8 else jnp.float32)


def widened(x: Array) -> Array:
    """``x`` as floats of at least 32 bits."""
    dtype = float_dtype(x.dtype)
    return x.astype(jnp.float32 if dtype.itemsize < 4 else dtype)


def _wire_dtype(dtype: Any) -> Any:
    """XLA may pack elements of less than a byte, so they travel in a type that holds them all."""
    if dtype == jnp.bool_ or jax.dtypes.itemsize_bits(dtype) >= 8:
        return dtype
    return jnp.dtype(jnp.int8 if jnp.issubdtype(dtype, jnp.integer) else jnp.bfloat16)


def _encode(leaf: Array, as_truths: bool) -> Array:
    if is_key(leaf):
        return jax.random.key_data(leaf)
    wire = jnp.dtype(bool) if as_truths else _wire_dtype(leaf.dtype)
    return leaf if wire == leaf.dtype else leaf.astype(wire)


def _decode(array: Array, dtype: Any) -> Array:
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(array, dtype=dtype)
    return array if array.dtype == dtype else array.astype(dtype)


class Form(NamedTuple):
    """What it takes to rebuild a pytree from the arrays that travelled."""

    structure: Any
    dtypes: tuple[Any, ...]

    def rebuild(self, arrays: Sequence[Array]) -> PyTree:
        leaves = [_decode(*pair) for pair in zip(arrays, self.dtypes, strict=True)]
        return jax.tree.unflatten(self.structure, leaves)


class Leaves:
    """The leaves of a pytree of arrays, as they travel."""

    def __init__(self, tree: PyTree, as_truths: bool = False) -> None:
        with_paths, structure = jax.tree.flatten_with_path(tree)
        self.form = Form(structure, tuple(leaf.dtype for _, leaf in with_paths))
        self.arrays = [_encode(leaf, as_truths) for _, leaf in with_paths]
        self.labels = tuple(
            label(path) if array is leaf else f"{label(path)} {leaf.dtype} as"
            for (path, leaf), array in zip(with_paths, self.arrays, strict=True)
        )


def as_control(value: Any, argument: str, shape: tuple[int, ...]) -> Array:
    """Integers that a handler reads: int32 or int64, with no value wrapped into a valid one."""
    if value is None:
        raise TypeError(f"mpijax: {argument} must be integers of shape {shape}, not None")
    check_integers_fit(value, argument)
    array = jnp.asarray(value)
    if not jnp.issubdtype(array.dtype, jnp.integer) or array.shape != shape:
        raise TypeError(
            f"mpijax: {argument} must be integers of shape {shape}, not {jax.typeof(array)}"
        )
    if array.dtype in (jnp.int32, jnp.int64):
        return array
    signed = array.astype(int)
    if jnp.issubdtype(array.dtype, jnp.signedinteger):
        return signed
    return jnp.where(signed < 0, jnp.iinfo(signed.dtype).max, signed)
