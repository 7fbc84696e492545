"""Computes the correctly rounded sum with XLA's own operations, for the shards in ``shard_map``.

The results have the same bits as those of csrc/reduce/exact.h, whose method this follows. A sum is
a fixed-point number in units of the smallest subnormal float. It is stored as 32-bit digits in
int64 words, which leave room for carries, so that the ranks can add their words in any order. Only
integer arithmetic touches the values, because XLA may flush subnormal floats to zero.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.leaves import is_inexact
from .._primitive.plan import Phase, Plan
from . import on_mesh
from .folds import Arrays

_DIGIT = 2**32 - 1
# The sum of this many rows fits the words before their carries are propagated.
_MAX_ROWS = 2**30


def _carried(digits: Array) -> Array:
    """Propagates the carries, so that every digit but the last lies in [0, 2**32)."""

    def step(carry: Array, digit: Array) -> tuple[Array, Array]:
        return (digit + carry) >> 32, (digit + carry) & _DIGIT

    carry, lower = lax.scan(step, 0 * digits[0], digits[:-1])
    return jnp.append(lower, digits[-1] + carry)


def _accumulated(values: Array) -> Array:
    """Returns the digits of a vector's sum, followed by its numbers of NaN, +inf and -inf.

    The lowest digit is always zero. It spares ``_rounded`` a special case for exact results.
    """
    info = jnp.finfo(values.dtype)
    bits = lax.bitcast_convert_type(values, f"uint{info.bits}").astype(jnp.uint64)
    field = (bits >> info.nmant) & (2**info.nexp - 1)
    significand = bits & (2**info.nmant - 1) | (field > 0).astype(jnp.uint64) << info.nmant
    position = jnp.maximum(field, 1) - 1
    low, high = (part << position % 32 for part in (significand & _DIGIT, significand >> 32))
    sign = jnp.where(jnp.isfinite(values), 1 - 2 * (bits >> info.bits - 1).astype(jnp.int64), 0)
    digits = jnp.zeros(2**info.nexp // 32 + 6, jnp.int64)
    for i, part in enumerate([low & _DIGIT, (low >> 32) + (high & _DIGIT), high >> 32]):
        digits = digits.at[position // 32 + 1 + i].add(sign * part.astype(jnp.int64))
    special = jnp.stack([jnp.isnan(values), values == jnp.inf, values == -jnp.inf]).sum(1)
    return jnp.concatenate([_carried(digits), special])


def _rounded(words: Array, dtype: Any) -> Array:
    """Rounds a result of ``_accumulated`` to the nearest float, with ties to even."""
    info, (nans, above, below) = jnp.finfo(dtype), words[-3:] > 0
    is_negative = _carried(words[:-3])[-1] < 0
    digits = _carried(jnp.where(is_negative, -1, 1) * words[:-3]).astype(jnp.uint64)
    starts = 32 * jnp.arange(len(digits))
    width = jnp.max(jnp.where(digits > 0, starts + 64 - lax.clz(digits).astype(jnp.int64), 0))
    dropped = jnp.maximum(width - info.nmant - 1, 32)
    # Keep one bit below the significand. The bits below that bit only decide a tie.
    shifts = starts - (dropped - 1)
    up, down = (jnp.clip(n, 0, 63).astype(jnp.uint64) for n in (shifts, -shifts))
    kept, has_more = jnp.sum(digits >> down << up), jnp.any(digits >> down << down != digits)
    significand = (kept + (has_more | (kept & 2 > 0))) >> 1
    # Adding the significand lets its leading bit, or a carry of the rounding, raise the exponent.
    field = jnp.minimum(dropped - 32, 2**info.nexp - 1).astype(jnp.uint64)
    bits = jnp.minimum((field << info.nmant) + significand, (2**info.nexp - 1) << info.nmant)
    bits |= is_negative.astype(jnp.uint64) << info.bits - 1
    finite = lax.bitcast_convert_type(bits.astype(f"uint{info.bits}"), dtype)
    infinite = jnp.where(nans | (above & below), jnp.nan, jnp.where(above, jnp.inf, -jnp.inf))
    return jnp.where(nans | above | below, infinite.astype(dtype), finite)


@functools.partial(jax.jit, static_argnums=0)
def _exact_sums(plan: Plan[Any], leaves: Arrays) -> Arrays:
    def local(rows: Array) -> Array:
        if not is_inexact(rows):
            return rows
        return jax.vmap(_accumulated, 1)(rows.reshape(len(rows), math.prod(rows.shape[1:])))

    def total(rows: Array, words: Array, dtype: Any) -> Array:
        if not is_inexact(rows):
            return words
        sums = jax.vmap(lambda column: _rounded(column, dtype))(words)
        return sums.reshape(1, *rows.shape[1:])

    merged = on_mesh.add(plan, list(map(local, leaves)))
    totals = [total(rows, words, rows.dtype) for rows, words in zip(leaves, merged, strict=True)]
    for i in range(0, len(leaves), 2) if plan.options.averages else ():
        # The divisor is a count, so its lowest bits are zero, and its digits give it exactly.
        unit = jnp.finfo(leaves[i + 1].dtype)
        first, offset = divmod(32 + unit.nmant - unit.minexp, 32)
        count = (merged[i + 1][:, first : first + 3] * 2.0 ** (32 * np.arange(3) - offset)).sum(1)
        totals[i] = (totals[i] / count.reshape(totals[i].shape)).astype(leaves[i].dtype)
    return totals


def exact_sum(plan: Plan[Any], leaves: Arrays) -> Arrays:
    """The ``on_mesh`` rule of the exact sum. Tangents get a plain sum, which can be transposed."""
    if plan.phase != Phase.VALUE:
        return on_mesh.add(plan, [rows.sum(0, keepdims=True) for rows in leaves])
    if any(len(rows) > _MAX_ROWS for rows in leaves):
        raise ValueError("mpijax: exact=True takes at most 2**30 entries on each device")
    with jax.enable_x64(True):
        return _exact_sums(plan, leaves)
