"""Implements the reduction operators of the C++ kernels in JAX, for where the kernels cannot run.

folds.py uses these functions for the reductions that NCCL and XLA lack. Each function merges ``a``,
the operand of an earlier rank, with ``b``, that of a later rank. The results must match those of
csrc/reduce/, where summaries.h defines the fields of each record.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._arrays.scaling import exponent_of, scaled, times, with_common_exponent


class Merge(NamedTuple):
    """A reduction operator.

    Attributes:
        function: Merges two operands.
        fields: The number of fields of a record, which lie along the last axis. It is 0 for an
            operator on plain numbers.
    """

    function: Callable[[Array, Array], Array]
    fields: int = 0


def _is_below(a: Array, b: Array) -> Array:
    """Returns ``a < b``, where -0 is below +0, and complex numbers compare lexicographically."""
    if jnp.iscomplexobj(a):
        by_value = (a.real < b.real) | ((a.real == b.real) & (a.imag < b.imag))
        same_real_sign = jnp.signbit(a.real) == jnp.signbit(b.real)
        by_sign = jnp.where(same_real_sign, _is_below(a.imag, b.imag), _is_below(a.real, b.real))
        return jnp.where(a == b, by_sign, by_value)
    return (a < b) | ((a == b) & jnp.signbit(a) & ~jnp.signbit(b))


def _extreme(is_max: bool, a: Array, b: Array) -> Array:
    """Returns the elementwise maximum or minimum, and propagates NaN."""
    is_better = _is_below(a, b) if is_max else _is_below(b, a)
    return jnp.where(~jnp.isnan(a) & (is_better | jnp.isnan(b)), b, a)


def _log_add_exp(a: Array, b: Array) -> Array:
    # For complex numbers, jnp.logaddexp returns NaN if both real parts are -inf.
    return jnp.where(b.real == -jnp.inf, a, jnp.where(a.real == -jnp.inf, b, jnp.logaddexp(a, b)))


def _add_counts(a: Array, b: Array) -> Array:
    """Adds the 64-bit counts in the first two words, and keeps any further words of ``a``."""
    low = a[..., 0] + b[..., 0]
    return a.at[..., 0].set(low).at[..., 1].add(b[..., 1] + (low < b[..., 0]).astype(a.dtype))


def _first_max(a: Array, b: Array) -> Array:
    """Merges records of a count (2 words), an index (2 words) and a key (4 words).

    The larger key wins, and ``a`` wins a tie. The samples of ``b`` follow those of ``a``, so the
    index of ``b`` is offset by the count of ``a``.
    """
    is_larger = jnp.zeros(a.shape[:-1], bool)
    for word in (7, 6, 5, 4):
        is_larger = jnp.where(a[..., word] == b[..., word], is_larger, b[..., word] > a[..., word])
    wins = b[..., :2].any(-1) & (is_larger | ~a[..., :2].any(-1))
    later_best = jnp.concatenate([_add_counts(b[..., 2:4], a), b[..., 4:]], -1)
    best = jnp.where(wins[..., None], later_best, a[..., 2:])
    return jnp.concatenate([_add_counts(a[..., :2], b), best], -1)


def _swapped_fields(swap: Array, a: Array, b: Array) -> tuple[Any, Any]:
    """Returns the fields of ``a`` and of ``b``, with the two exchanged where ``swap`` is true."""
    pair = jnp.where(swap[..., None], b, a), jnp.where(swap[..., None], a, b)
    return jnp.unstack(pair[0], axis=-1), jnp.unstack(pair[1], axis=-1)


def _record(*fields: Array) -> Array:
    return jnp.stack(fields, -1)


def _in_double(merge: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    """Runs a merge in double precision, as the C++ kernels do. The lowering enables x64.

    In float32, the share of a rank that is far lighter than another rank would underflow.
    """

    def widened(a: Array, b: Array) -> Array:
        wide = jnp.promote_types(a.dtype, jnp.float64)
        return merge(a.astype(wide), b.astype(wide)).astype(a.dtype)

    return widened


def _log_sums(a: Array, b: Array) -> Array:
    """Merges records (shift, top, rest), which stand for ``exp(shift) * (top + rest)``."""
    swap = (b[..., 0].real > a[..., 0].real) | jnp.isnan(b[..., 0])
    (shift, top, rest), (lower, more_top, more_rest) = _swapped_fields(swap, a, b)
    below = times(more_top + more_rest, jnp.exp(lower.real - shift.real))
    same_shift = shift == lower
    return _record(
        shift,
        top + jnp.where(same_shift, more_top, 0),
        rest + jnp.where(same_shift, more_rest, below),
    )


def _scaled_sums(a: Array, b: Array) -> Array:
    """Merges records (exponent, value), which stand for ``value * 2**exponent``."""
    (exponent, value), (lower, more) = _swapped_fields(b[..., 0].real > a[..., 0].real, a, b)
    # Keep the factor from underflowing to zero, which would turn an infinite value into NaN.
    gap = jnp.maximum((lower - exponent).real, jnp.finfo(value.dtype).minexp)
    return _record(exponent, value + scaled(more, gap))


def rescale(source: Array, target: Array) -> Array:
    """Returns the factor that converts from units of ``exp(source)`` to units of ``exp(target)``.

    The factor is ``exp(source - target)``, and is 1 for equal infinities too.
    """
    return jnp.exp(jnp.where(source == target, 0, source - target))


def _with_shifts(record: Array, shifts: Array) -> Array:
    """Converts a record of moments to a new weight shift and value shift."""
    weight, value = jnp.unstack(rescale(record[..., :2].real, shifts), axis=-1)
    moved = times(record[..., 2:6], _record(weight, value, value, value * value))
    return jnp.concatenate([shifts, moved, record[..., 6:]], -1)


def _interpolate(start: Array, end: Array, share: Array) -> Array:
    return jnp.where(jnp.isfinite(start), start + times(end - start, share), start + end)


def _moments(a: Array, b: Array) -> Array:
    """Merges records of weighted moments.

    The fields are the weight shift, the value shift, the weight, the mean of x, the mean of y, the
    covariance of x and y, and the binary exponents of the weight and of the covariance.
    """
    one_is_empty = (a[..., 2] == 0) | (b[..., 2] == 0)
    full, empty = (_record(*fields) for fields in _swapped_fields(a[..., 2] == 0, a, b))
    # Multiply by zero, so that a NaN propagates even from a record that has no weight.
    alone = full.at[..., 3:6].add(0 * empty[..., 3:6])

    shifts = jnp.maximum(a[..., :2].real, b[..., :2].real)
    a, b = _with_shifts(a, shifts), _with_shifts(b, shifts)
    weights, weight_unit = with_common_exponent(*((r[..., 2].real, r[..., 6].real) for r in (a, b)))
    heavy, light = _swapped_fields(weights[1] > weights[0], a, b)
    weight = weights[0] + weights[1]
    share = jnp.minimum(*weights) / weight
    dx, dy = light[3] - heavy[3], light[4] - heavy[4]
    between = scaled(dx, -exponent_of(dx)) * scaled(dy, -exponent_of(dy)).conj()
    moments, unit = with_common_exponent(
        (times(heavy[5], 1 - share), heavy[7].real),
        (times(light[5], share), light[7].real),
        (times(between, share * (1 - share)), exponent_of(dx) + exponent_of(dy)),
    )
    means = [_interpolate(heavy[i], light[i], share) for i in (3, 4)]
    both = _record(
        *heavy[:2], weight, *means, moments[0] + moments[1] + moments[2], weight_unit, unit
    )
    return jnp.where(one_is_empty[..., None], alone, both)


MERGES = {
    "sum": Merge(jnp.add),
    "prod": Merge(jnp.multiply),
    "max": Merge(functools.partial(_extreme, True)),
    "min": Merge(functools.partial(_extreme, False)),
    "logaddexp": Merge(_log_add_exp),
    "band": Merge(jnp.bitwise_and),
    "bor": Merge(jnp.bitwise_or),
    "bxor": Merge(jnp.bitwise_xor),
    "agreed": Merge(jnp.bitwise_or),
    "count": Merge(_add_counts, 2),
    "bounded_count": Merge(_add_counts, 4),
    "first_max": Merge(_first_max, 8),
    "logsum": Merge(_in_double(_log_sums), 3),
    "scaled_sum": Merge(_scaled_sums, 2),
    "moments": Merge(_in_double(_moments), 8),
}
