"""Maps real numbers to unsigned integers that have the same order, and back.

Quantiles and extremes use the keys to compare and sort all real dtypes in the same way.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .leaves import is_inexact, widened


def _top_bit(dtype: Any) -> Array:
    bits = 8 * jnp.dtype(dtype).itemsize
    return jnp.ones((), f"uint{bits}") << (bits - 1)


def to_key(x: Array) -> Array:
    """Returns a uint32 or uint64 key for each real number, in the same order as the numbers.

    0.0 and -0.0 have the same key. The key of a NaN is unspecified.
    """
    if not is_inexact(x):
        unsigned = jnp.dtype(jnp.uint64 if x.dtype.itemsize == 8 else jnp.uint32)
        signed = jnp.issubdtype(x.dtype, jnp.signedinteger)
        return x.astype(unsigned) ^ _top_bit(unsigned) if signed else x.astype(unsigned)
    x = widened(x)
    top = _top_bit(x.dtype)
    bits = lax.bitcast_convert_type(x, top.dtype)
    # Invert all bits of a negative number, which reverses the order of the magnitudes. Set the top
    # bit of any other number, which puts the number above all negative numbers.
    return jnp.where(bits > top, ~bits, bits | top)


def from_key(key: Array, dtype: Any) -> Array:
    """Returns the float of ``dtype`` that ``to_key`` maps to ``key``."""
    top = _top_bit(dtype)
    return lax.bitcast_convert_type(jnp.where(key >= top, key ^ top, ~key), dtype)
