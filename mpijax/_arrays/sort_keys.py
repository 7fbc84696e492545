"""Unsigned integers that order as the numbers they stand for."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .leaves import is_inexact, widened


def _top_bit(dtype: Any) -> Array:
    bits = 8 * jnp.dtype(dtype).itemsize
    return jnp.ones((), f"uint{bits}") << (bits - 1)


def to_key(x: Array) -> Array:
    """A key of 32 or 64 bits for real ``x``. Both zeros get the same one; NaNs get any."""
    if not is_inexact(x):
        unsigned = jnp.dtype(jnp.uint64 if x.dtype.itemsize == 8 else jnp.uint32)
        signed = jnp.issubdtype(x.dtype, jnp.signedinteger)
        return x.astype(unsigned) ^ _top_bit(unsigned) if signed else x.astype(unsigned)
    x = widened(x)
    top = _top_bit(x.dtype)
    bits = lax.bitcast_convert_type(x, top.dtype)
    return jnp.where(bits > top, ~bits, bits | top)


def from_key(key: Array, dtype: Any) -> Array:
    """The float that has this key."""
    top = _top_bit(dtype)
    return lax.bitcast_convert_type(jnp.where(key >= top, key ^ top, ~key), dtype)
