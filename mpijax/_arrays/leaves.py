"""Converts pytrees to the plain arrays that the FFI handlers take, and converts the results back.

In the functions that validate input, ``argument`` is the name that error messages use for it.
"""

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
    """Raises OverflowError if a NumPy leaf holds integers that JAX would truncate.

    Without ``jax_enable_x64``, JAX silently keeps only the low 32 bits of a 64-bit NumPy integer.
    """
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, NUMPY) and leaf.dtype.char in "lLqQ" and leaf.size:
            limits = np.iinfo(jax.dtypes.canonicalize_dtype(leaf.dtype))
            if limits.bits < 64 and not limits.min <= leaf.min() <= leaf.max() <= limits.max:
                raise OverflowError(
                    f"mpijax: {argument} holds integers that do not fit {limits.dtype}; enable "
                    "jax_enable_x64"
                )


def check_arrays(tree: PyTree, argument: str) -> None:
    """Raises TypeError if a leaf is neither an array of numbers nor a Python scalar."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not valid_jaxtype(leaf) or isinstance(leaf, jax.ShapeDtypeStruct):
            raise TypeError(
                f"mpijax: {argument}{jax.tree_util.keystr(path)} is of type {type(leaf).__name__}; "
                "pass JAX or NumPy arrays of numbers, or Python scalars. To send other objects, "
                "use mpijax.bcast_object, allgather_object or gather_object."
            ) from None


def as_arrays(tree: PyTree, argument: str = "x") -> PyTree:
    """Validates the leaves of ``tree``, and converts each leaf to a JAX array."""
    if all(isinstance(leaf, Array) for leaf in jax.tree.leaves(tree)):
        return tree
    check_arrays(tree, argument)
    check_integers_fit(tree, argument)
    return jax.tree.map(jnp.asarray, tree)


def label(path: Any) -> str:
    """Returns a leaf's key path as text that is the same on all ranks."""
    # Remove memory addresses, which the repr of a key may contain and which differ between ranks.
    return re.sub(r" at 0x[0-9a-f]+", "", jax.tree_util.keystr(path))


def is_key(array: Any) -> bool:
    """Returns whether ``array`` holds typed PRNG keys."""
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def is_inexact(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def float_dtype(dtype: Any) -> Any:
    """Returns the dtype that ``jnp.mean`` returns for an input of ``dtype``."""
    if jnp.issubdtype(dtype, jnp.inexact):
        return jnp.dtype(dtype)
    return jnp.dtype(jnp.float64 if jnp.dtype(dtype).itemsize == 8 else jnp.float32)


def widened(x: Array) -> Array:
    """Converts ``x`` to a floating-point or complex dtype of at least 32 bits."""
    dtype = float_dtype(x.dtype)
    return x.astype(jnp.float32 if dtype.itemsize < 4 else dtype)


def _wire_dtype(dtype: Any) -> Any:
    """Returns the dtype in which elements of ``dtype`` are sent.

    XLA may pack several elements of less than a byte, such as int4, into one byte. The handlers
    need whole bytes, so such elements are sent in a wider dtype that represents every value
    exactly.
    """
    if dtype == jnp.bool_ or jax.dtypes.itemsize_bits(dtype) >= 8:
        return dtype
    return jnp.dtype(jnp.int8 if jnp.issubdtype(dtype, jnp.integer) else jnp.bfloat16)


def _encode(leaf: Array, as_bool: bool) -> Array:
    """Converts a leaf to the array that is sent. PRNG keys are sent as their raw data."""
    if is_key(leaf):
        return jax.random.key_data(leaf)
    wire = jnp.dtype(bool) if as_bool else _wire_dtype(leaf.dtype)
    return leaf if wire == leaf.dtype else leaf.astype(wire)


def _decode(array: Array, dtype: Any) -> Array:
    """Undoes ``_encode`` for a leaf whose original dtype was ``dtype``."""
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(array, dtype=dtype)
    return array if array.dtype == dtype else array.astype(dtype)


class Form(NamedTuple):
    """The structure and the original leaf dtypes of a pytree, from which a result is rebuilt."""

    structure: Any
    dtypes: tuple[Any, ...]

    def rebuild(self, arrays: Sequence[Array]) -> PyTree:
        leaves = [_decode(*pair) for pair in zip(arrays, self.dtypes, strict=True)]
        return jax.tree.unflatten(self.structure, leaves)


class Leaves:
    """A pytree of arrays, flattened and converted for sending.

    With ``as_bool``, the leaves are converted to booleans, as the logical operators need.

    Attributes:
        form: Rebuilds a pytree of the same structure and dtypes from an operation's results.
        arrays: The arrays to send, one for each leaf.
        labels: The key path of each leaf, for the description of the call that the ranks compare.
            The label of a converted leaf also names the leaf's original dtype.
    """

    def __init__(self, tree: PyTree, as_bool: bool = False) -> None:
        with_paths, structure = jax.tree.flatten_with_path(tree)
        self.form = Form(structure, tuple(leaf.dtype for _, leaf in with_paths))
        self.arrays = [_encode(leaf, as_bool) for _, leaf in with_paths]
        self.labels = tuple(
            label(path) if array is leaf else f"{label(path)} {leaf.dtype} as"
            for (path, leaf), array in zip(with_paths, self.arrays, strict=True)
        )


def as_control(value: Any, argument: str, shape: tuple[int, ...]) -> Array:
    """Converts ``value`` to a control operand: integers such as peers that a handler reads.

    The result has dtype int32 or int64. An unsigned value that is too large becomes the largest
    integer rather than wrapping around, because the wrapped value might be valid.
    """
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
