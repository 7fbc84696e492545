"""The sums of the weights and of their squares, for the divisor of a weighted covariance.

That divisor contains ``sum(w)² - sum(w²)``, which cancels when one weight dominates. So the largest
weights are summed apart from the others, and the square of a dominant weight is never subtracted.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._arrays.scaling import exponent_of, lowest_exponent, multiplied, scaled, scaled_far
from .records import ScaledResult, Summary, stack, unless_zero


def _is_single(top: Array) -> Array:
    """Returns whether the top sums are those of a single weight.

    The top weights are of similar size, so two or more of them are far from the threshold.
    """
    return top[1] > 0.99 * top[0] ** 2


class WeightSumsResult(NamedTuple):
    """The merged result of a ``WeightSums``, with the weights in units of ``exp(shift)``.

    Attributes:
        shift: The logarithm of the largest weight, rounded down to an integer.
        exponent: The binary exponent of ``rest``. It is zero unless ``top`` holds a single weight.
        top: The sum of the weights whose logarithms round down to ``shift``, and of their squares.
        rest: The same two sums for the other weights, divided by ``2**exponent``.
    """

    shift: Any
    exponent: Any
    top: Array
    rest: Array

    def ddof_factor(self, ddof: Array) -> ScaledResult:
        """Returns ``1 / (1 - ddof * sum(w²) / sum(w)²)``, or NaN unless that is positive."""
        (top, top_squares), (rest, rest_squares) = self.top, self.rest
        ddof, total = ddof.astype(top.dtype), top + scaled_far(rest, self.exponent)
        unit = jnp.where(ddof == 1, self.exponent, 0)
        # This is the sum of the products of all pairs of different weights, over 2**unit.
        pairs = jnp.where(_is_single(self.top), 0, top**2 - top_squares)
        pairs += scaled_far(rest * (top + total) - rest_squares, self.exponent - unit)
        freedom = scaled(1 - ddof, -unit) + ddof * pairs / total**2
        return ScaledResult(-unit, jnp.where(freedom > 0, 1 / freedom, jnp.nan))


class WeightSums(Summary):
    """The sums of a vector of non-negative weights and of their squares.

    They travel as two records of ``LogSum``, whose merge keeps the top terms apart from the rest.
    """

    weights: Array
    op = "logsum"

    def _headroom(self) -> int:
        """Returns the exponent by which the records are scaled up, so that a tiny rest survives."""
        return -lowest_exponent(self.weights.dtype) - 40

    def _shifts(self) -> Array:
        """Returns the rounded logarithms, clipped so that their exponentials are normal numbers."""
        limit = math.floor(-math.log(jnp.finfo(self.weights.dtype).tiny))
        return jnp.clip(jnp.floor(jnp.log(self.weights)), -limit, limit)

    def _sums(self, terms: Array, shift: Array, exponents: tuple[Any, Any]) -> list[Array]:
        """Returns the sums of ``terms`` and of ``terms * weights``, for the top and for the rest.

        They are in units of ``exp(shift)``, and are multiplied by ``2**exponents``.
        """
        at_top, unit = self._shifts() == shift, jnp.exp(-shift)
        exponent = jnp.where(at_top, *exponents)
        plain = multiplied(terms, unit, exponent=exponent)
        both = jnp.stack([plain, plain * (self.weights * unit)])
        return [jnp.sum(both * side.astype(both.dtype), 1) for side in (at_top, ~at_top)]

    def record(self) -> Array:
        lowest = math.ceil(math.log(jnp.finfo(self.weights.dtype).tiny))
        shift = jnp.max(self._shifts(), initial=lowest)
        sums = self._sums(self.weights, shift, (self._headroom(),) * 2)
        return stack(jnp.stack([shift, 2 * shift]), *sums)

    def unpack(self, record: Array) -> WeightSumsResult:
        headroom = jnp.int32(self._headroom())
        top, rest = scaled(record[:, 1], -headroom), record[:, 2]
        exponent = jnp.where(_is_single(top) & (rest[0] != 0), exponent_of(rest[0]) - headroom, 0)
        rest = scaled(rest, -headroom - exponent)
        return WeightSumsResult(record[0, 0], exponent, top, rest)

    def tangent(self, dots: "WeightSums", result: WeightSumsResult) -> WeightSumsResult:
        dw = unless_zero(dots.weights)
        dw = jnp.zeros_like(self.weights) if dw is None else dw
        sums = self._sums(dw, result.shift, (0, -result.exponent))
        return WeightSumsResult(None, None, *(each * jnp.array([1, 2]) for each in sums))
