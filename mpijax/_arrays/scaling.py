"""Exact scaling by powers of two, which keeps intermediate values within a float's range.

Exponents are int32 and have no derivative. Powers are built from bits, and only ever multiply: XLA
would turn ``x / a / b`` into ``x / (a * b)``.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def _bits(info: Any) -> Any:
    return np.dtype(f"int{info.bits}").type


def lowest_exponent(dtype: Any) -> int:
    return jnp.finfo(dtype).minexp


def exponent_of(x: Array) -> Array:
    """floor(log2(|x|)), clipped so that both its power and the inverse are normal numbers."""
    info = jnp.finfo(x.dtype)
    bits = _bits(info)
    field = lax.bitcast_convert_type(abs(lax.stop_gradient(x)), bits)
    field = lax.shift_right_logical(field, bits(info.nmant)) - bits(info.maxexp - 1)
    return lax.clamp(bits(info.minexp), field, bits(-info.minexp)).astype(jnp.int32)


def power_of_two(exponent: Array, dtype: Any) -> Array:
    """Zero below the range of the dtype's real part, and its largest power above."""
    info = jnp.finfo(dtype)
    bits, bias = _bits(info), info.maxexp - 1
    field = lax.clamp(bits(0), exponent.astype(bits) + bits(bias), bits(2 * bias))
    return lax.bitcast_convert_type(lax.shift_left(field, bits(info.nmant)), info.dtype)


def times(x: Array, factor: Array) -> Array:
    """For a real factor. A complex product would make NaN of an infinite part."""
    factor = factor.astype(x.real.dtype)
    return lax.complex(x.real * factor, x.imag * factor) if jnp.iscomplexobj(x) else x * factor


def scaled(x: Array, exponent: Array) -> Array:
    """``x * 2**exponent``."""
    return times(x, power_of_two(exponent, x.dtype))


def quotient(x: Array, divisor: Array) -> Array:
    """``x / divisor``, whose derivative would square the divisor."""
    exponent = -exponent_of(divisor)
    return scaled(x, exponent) / scaled(divisor, exponent)


def weight_exponent(weights: Array, axes: tuple[int, ...]) -> Array:
    return exponent_of(jnp.max(abs(lax.stop_gradient(weights)), axes, initial=0))


def weighted(x: Array, weights: Array, exponent: Array) -> Array:
    """``x * weights / 2**exponent``. A weight that would underflow is scaled after the product."""
    light = abs(weights) < power_of_two(exponent + lowest_exponent(weights.dtype), weights.dtype)
    inverse = power_of_two(-exponent, weights.dtype)
    first = times(weights, jnp.where(light, 1, inverse))
    product = x * first if jnp.iscomplexobj(first) else times(x, first)
    return times(product, jnp.where(light, inverse, 1))
