"""The native kernels once more, as XLA's own operations, for arrays that are to stay on a GPU.

Each takes an earlier rank's operand and a later one's. csrc/reduce/ says what the records hold.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._arrays.scaling import exponent_of, scaled, times


class Merge(NamedTuple):
    function: Callable[[Array, Array], Array]
    fields: int = 0  # of a record, along the last axis; none for plain numbers


def _is_below(a: Array, b: Array) -> Array:
    if jnp.iscomplexobj(a):
        by_value = (a.real < b.real) | ((a.real == b.real) & (a.imag < b.imag))
        are_alike = jnp.signbit(a.real) == jnp.signbit(b.real)
        by_sign = jnp.where(are_alike, _is_below(a.imag, b.imag), _is_below(a.real, b.real))
        return jnp.where(a == b, by_sign, by_value)
    return (a < b) | ((a == b) & jnp.signbit(a) & ~jnp.signbit(b))


def _extreme(is_max: bool, a: Array, b: Array) -> Array:
    is_better = _is_below(a, b) if is_max else _is_below(b, a)
    return jnp.where(~jnp.isnan(a) & (is_better | jnp.isnan(b)), b, a)


def _add_counts(a: Array, b: Array) -> Array:
    """Of the first two words. Any others are ``a``'s."""
    low = a[..., 0] + b[..., 0]
    return a.at[..., 0].set(low).at[..., 1].add(b[..., 1] + (low < b[..., 0]).astype(a.dtype))


def _first_max(a: Array, b: Array) -> Array:
    is_larger = jnp.zeros(a.shape[:-1], bool)
    for word in (7, 6, 5, 4):
        is_larger = jnp.where(a[..., word] == b[..., word], is_larger, b[..., word] > a[..., word])
    wins = b[..., :2].any(-1) & (is_larger | ~a[..., :2].any(-1))
    theirs = jnp.concatenate([_add_counts(b[..., 2:4], a), b[..., 4:]], -1)
    best = jnp.where(wins[..., None], theirs, a[..., 2:])
    return jnp.concatenate([_add_counts(a[..., :2], b), best], -1)


def _ordered(swap: Array, a: Array, b: Array) -> tuple[Any, Any]:
    """The fields of both, swapped where asked."""
    pair = jnp.where(swap[..., None], b, a), jnp.where(swap[..., None], a, b)
    return jnp.unstack(pair[0], axis=-1), jnp.unstack(pair[1], axis=-1)


def _record(*fields: Array) -> Array:
    return jnp.stack(fields, -1)


def _log_sums(a: Array, b: Array) -> Array:
    swap = (b[..., 0].real > a[..., 0].real) | jnp.isnan(b[..., 0])
    (shift, top, rest), (lower, more_top, more_rest) = _ordered(swap, a, b)
    below = times(more_top + more_rest, jnp.exp(lower.real - shift.real))
    is_level = shift == lower
    return _record(
        shift, top + jnp.where(is_level, more_top, 0), rest + jnp.where(is_level, more_rest, below)
    )


def _scaled_sums(a: Array, b: Array) -> Array:
    (exponent, value), (lower, more) = _ordered(b[..., 0].real > a[..., 0].real, a, b)
    gap = jnp.maximum((lower - exponent).real, jnp.finfo(value.dtype).minexp)
    return _record(exponent, value + scaled(more, gap))


def _in_one_unit(*terms: tuple[Array, Array]) -> tuple[list[Array], Array]:
    """Numbers given as (value, exponent), over the power of two that suits the largest."""
    sizes = [jnp.where(v == 0, -(2**20), e + exponent_of(v)) for v, e in terms]
    unit = functools.reduce(jnp.maximum, sizes)
    unit = jnp.where(unit == -(2**20), 0, unit)
    return [scaled(value, exponent - unit) for value, exponent in terms], unit


def _in_units(record: Array, shifts: Array) -> Array:
    own = record[..., :2].real
    factors = jnp.exp(jnp.where(own == shifts, 0, own - shifts))
    weight, value = jnp.unstack(factors, axis=-1)
    moved = times(record[..., 2:6], _record(weight, value, value, value * value))
    return jnp.concatenate([shifts, moved, record[..., 6:]], -1)


def _step(start: Array, end: Array, share: Array) -> Array:
    return jnp.where(jnp.isfinite(start), start + times(end - start, share), start + end)


def _moments(a: Array, b: Array) -> Array:
    is_alone = (a[..., 2] == 0) | (b[..., 2] == 0)
    full, empty = (_record(*fields) for fields in _ordered(a[..., 2] == 0, a, b))
    alone = full.at[..., 3:6].add(0 * empty[..., 3:6])  # a NaN counts without any weight

    shifts = jnp.maximum(a[..., :2].real, b[..., :2].real)
    a, b = _in_units(a, shifts), _in_units(b, shifts)
    weights, weight_unit = _in_one_unit(*((r[..., 2].real, r[..., 6].real) for r in (a, b)))
    heavy, light = _ordered(weights[1] > weights[0], a, b)
    weight = weights[0] + weights[1]
    share = jnp.minimum(*weights) / weight
    dx, dy = light[3] - heavy[3], light[4] - heavy[4]
    between = scaled(dx, -exponent_of(dx)) * scaled(dy, -exponent_of(dy)).conj()
    moments, unit = _in_one_unit(
        (times(heavy[5], 1 - share), heavy[7].real),
        (times(light[5], share), light[7].real),
        (times(between, share * (1 - share)), exponent_of(dx) + exponent_of(dy)),
    )
    means = [_step(heavy[i], light[i], share) for i in (3, 4)]
    both = _record(
        *heavy[:2], weight, *means, moments[0] + moments[1] + moments[2], weight_unit, unit
    )
    return jnp.where(is_alone[..., None], alone, both)


MERGES = {
    "sum": Merge(jnp.add),
    "prod": Merge(jnp.multiply),
    "max": Merge(functools.partial(_extreme, True)),
    "min": Merge(functools.partial(_extreme, False)),
    "band": Merge(jnp.bitwise_and),
    "bor": Merge(jnp.bitwise_or),
    "bxor": Merge(jnp.bitwise_xor),
    "agreed": Merge(jnp.bitwise_or),
    "count": Merge(_add_counts, 2),
    "bounded_count": Merge(_add_counts, 4),
    "first_max": Merge(_first_max, 8),
    "logsum": Merge(_log_sums, 3),
    "scaled_sum": Merge(_scaled_sums, 2),
    "moments": Merge(_moments, 8),
}
