"""Scales by powers of two, to keep intermediate values from overflowing or underflowing.

Multiplying by a power of two is exact. Exponents are int32 arrays, and have no derivative.

The powers are built directly from their bit patterns. They are only ever used as factors, never as
divisors, because XLA rewrites ``x / a / b`` as ``x / (a * b)``, in which ``a * b`` may overflow.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def _integer_type(info: Any) -> Any:
    """Returns the signed integer type that is as wide as the float that ``info`` describes."""
    return np.dtype(f"int{info.bits}").type


def lowest_exponent(dtype: Any) -> int:
    """Returns the exponent of the smallest normal number of ``dtype``."""
    return jnp.finfo(dtype).minexp


def exponent_of(x: Array) -> Array:
    """Returns ``floor(log2(|x|))``, clipped so that ``2**e`` and ``2**-e`` are normal numbers."""
    info = jnp.finfo(x.dtype)
    bits = _integer_type(info)
    field = lax.bitcast_convert_type(abs(lax.stop_gradient(x)), bits)
    field = lax.shift_right_logical(field, bits(info.nmant)) - bits(info.maxexp - 1)
    return lax.clamp(bits(info.minexp), field, bits(-info.minexp)).astype(jnp.int32)


def power_of_two(exponent: Array, dtype: Any) -> Array:
    """Returns ``2**exponent`` in the real dtype that corresponds to ``dtype``.

    An exponent below the normal range results in zero. An exponent above the range results in the
    largest finite power of two.
    """
    info = jnp.finfo(dtype)
    bits, bias = _integer_type(info), info.maxexp - 1
    field = lax.clamp(bits(0), exponent.astype(bits) + bits(bias), bits(2 * bias))
    return lax.bitcast_convert_type(lax.shift_left(field, bits(info.nmant)), info.dtype)


def times(x: Array, factor: Array) -> Array:
    """Multiplies ``x`` by a real factor.

    The parts of a complex ``x`` are multiplied separately. A complex product would multiply an
    infinite part by the factor's zero imaginary part, which results in NaN.
    """
    factor = factor.astype(x.real.dtype)
    return lax.complex(x.real * factor, x.imag * factor) if jnp.iscomplexobj(x) else x * factor


def scaled(x: Array, exponent: Array) -> Array:
    """Returns ``x * 2**exponent``."""
    return times(x, power_of_two(exponent, x.dtype))


def scaled_far(x: Array, exponent: Array) -> Array:
    """Returns ``x * 2**exponent`` in two equal steps, so that the power itself need not fit."""
    half = exponent >> 1
    return scaled(scaled(x, half), exponent - half)


def split_exponent(x: Array) -> tuple[Array, Array]:
    """Returns a mantissa near 1 and an exponent that together equal ``x``. Zero is (0, 0)."""
    exponent = jnp.where(x != 0, exponent_of(x), 0)
    return scaled(x, -exponent), exponent


def _product(a: Array, b: Array) -> Array:
    """Returns ``a * b`` for any mix of real and complex operands."""
    if not jnp.iscomplexobj(b):
        return times(a, b)
    return a * b if jnp.iscomplexobj(a) else times(b, a)


def multiplied(x: Array, *factors: Array, exponent: Any = 0) -> Array:
    """Returns ``x`` times the factors and ``2**exponent``, even if their product is out of range.

    The result is linear in ``x``. All intermediate values lie between ``x`` and the result, and the
    same holds for the transpose.
    """
    if not factors:
        return scaled_far(x, jnp.asarray(exponent))
    mantissas, exponents = zip(*map(split_exponent, factors), strict=True)
    product, exponent = functools.reduce(_product, mantissas), sum(exponents, exponent)
    # A product of zero absorbs the power of two. Otherwise the transpose could overflow before it
    # multiplies by that zero.
    absorbed = jnp.where(product == 0, exponent, 0)
    return scaled_far(_product(x, scaled_far(product, absorbed)), exponent - absorbed)


def with_common_exponent(*terms: tuple[Array, Array]) -> tuple[list[Array], Array]:
    """Rescales pairs (value, exponent) to the exponent of the largest number among them.

    Returns the rescaled values and that exponent, which is 0 if all values are zero.
    """
    sizes = [jnp.where(v == 0, -(2**20), e + exponent_of(v)) for v, e in terms]
    unit = functools.reduce(jnp.maximum, sizes)
    unit = jnp.where(unit == -(2**20), 0, unit)
    return [scaled(value, exponent - unit) for value, exponent in terms], unit


def quotient(x: Array, divisor: Array) -> Array:
    """Returns ``x / divisor``, computed so that the derivative stays in range.

    The derivative of a quotient squares the divisor, so both operands are first scaled to bring the
    divisor near 1.
    """
    exponent = -exponent_of(divisor)
    return scaled(x, exponent) / scaled(divisor, exponent)


def weight_exponent(weights: Array, axes: tuple[int, ...]) -> Array:
    """Returns the exponent of the largest absolute weight along ``axes``."""
    return exponent_of(jnp.max(abs(lax.stop_gradient(weights)), axes, initial=0))


def weighted(x: Array, weights: Array, exponent: Array) -> Array:
    """Returns ``x * weights / 2**exponent``.

    A weight is normally scaled before it multiplies ``x``, so that the product cannot overflow. If
    the scaled weight would underflow, the product is scaled instead.
    """
    would_underflow = abs(weights) < power_of_two(
        exponent + lowest_exponent(weights.dtype), weights.dtype
    )
    inverse = power_of_two(-exponent, weights.dtype)
    first = times(weights, jnp.where(would_underflow, 1, inverse))
    product = x * first if jnp.iscomplexobj(first) else times(x, first)
    return times(product, jnp.where(would_underflow, inverse, 1))
