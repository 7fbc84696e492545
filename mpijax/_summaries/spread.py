"""The summary of weight, mean and variance, on which every variance in mpijax is built.

Weights and deviations are scaled by powers of two before they are multiplied or summed. So an
intermediate value cannot overflow or underflow unless the final result does.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._arrays.scaling import exponent_of, lowest_exponent, scaled, times, weight_exponent, weighted
from .._ops.merges import rescale
from .records import Axes, Summary, stack, static


def _inner_products(left: Array, right: Array) -> Array:
    """Returns ``left.T @ right``, summed over blocks of rows.

    A single matrix product adds its terms one after another, so a float32 sum soon stops growing.
    """
    rows, columns = left.shape
    # With at least `columns` rows in a block, the partial products are no larger than the data.
    block = max(4096, columns)
    whole = rows // block * block
    rest = [jax.lax.slice_in_dim(x, whole, rows) for x in (left, right)]
    total = jnp.matmul(rest[0].T, rest[1], precision="highest")
    if whole == 0:
        return total
    blocks = [x[:whole].reshape(-1, block, columns) for x in (left, right)]
    return total + jnp.einsum("bri,brj->bij", *blocks, precision="highest").sum(0)


def _scaled_down(x: Array, exponent: Array) -> Array:
    """Returns ``x / 2**exponent``, or zero where that overflows.

    The exponent is chosen from the weighted samples, so only a sample without weight can overflow.
    """
    y = scaled(x, -exponent)
    return jnp.where(jnp.isinf(y) & jnp.isfinite(x), 0, y)


@jax.custom_jvp
def _square(x: Array, exponent: Array) -> Array:
    """Returns ``|x|² / 2**exponent``.

    The custom derivative never multiplies two large or two small numbers in the backward pass.
    """
    return (_scaled_down(x, exponent) * x.conj()).real


_square.defjvps(lambda dot, _, x, exponent: 2 * (_scaled_down(x, exponent) * dot.conj()).real, None)


class SpreadResult(NamedTuple):
    """The merged result of a ``Spread``.

    The variance, with ddof 0, is ``deviation * 2**exponent``. Both factors are near the standard
    deviation. So derivatives with respect to ``deviation`` are within the dtype's range whenever
    the derivatives of the variance or of the standard deviation are.

    Attributes:
        weight_shift: The weight is in units of ``exp(weight_shift)``.
        value_shift: The samples behind the mean and variance are in units of ``exp(value_shift)``.
        weight_exponent: The binary exponent of the total weight.
        exponent: The binary exponent of the variance. It is zero for a covariance matrix.
        scaled_weight: The total weight divided by ``2**weight_exponent``.
        mean: The weighted mean.
        deviation: The variance divided by ``2**exponent``.
    """

    weight_shift: Any
    value_shift: Any
    weight_exponent: Any
    exponent: Any
    scaled_weight: Array
    mean: Array
    deviation: Array

    @property
    def weight(self) -> Array:
        return scaled(self.scaled_weight, self.weight_exponent)

    @property
    def variance(self) -> Array:
        return scaled(self.deviation, self.exponent)

    @property
    def magnitude(self) -> Array:
        """The binary exponent of the standard deviation, or the lowest exponent if that is zero."""
        return jnp.where(self.deviation == 0, lowest_exponent(self.deviation.dtype), self.exponent)

    def variance_in(self, exponent: Array) -> Array:
        """Returns the variance of ``x / 2**exponent``. ``exponent`` is at least ``magnitude``."""
        step = self.exponent - 2 * exponent
        # Cap the factor for a zero variance, whose exponent is arbitrary. A huge factor would turn
        # its zero gradient into NaN.
        return scaled(self.deviation, jnp.where(self.deviation == 0, jnp.minimum(step, 64), step))

    def root(self, factor: Array) -> Array:
        """Returns ``sqrt(variance * factor)``, even if the variance itself is out of range."""
        return scaled(jnp.sqrt(scaled(self.deviation, -self.exponent) * factor), self.exponent)


class Spread(Summary):
    """The total weight, mean and variance of samples.

    Attributes:
        x: The samples, in units of ``exp(value_shift)``.
        axes: The axes to reduce.
        weights: The weights, in units of ``exp(weight_shift)``, with as many dimensions as ``x``.
            None means that each weight is 1.
        within: If given, each sample stands for a group of samples that has this variance.
        weight_shift: The logarithm of the unit of the weights. None means 0.
        value_shift: The logarithm of the unit of the samples. None means 0.
        bounded: Whether the largest weight is 1, so that the weights need no scaling.
        squared: Whether to weight by the squares of ``weights``. It requires ``bounded``.
        outer: Whether to compute a covariance matrix. Then ``x`` is (samples, variables).
    """

    x: Array
    axes: Axes = static()
    weights: Array | None = None
    within: Array | None = None
    weight_shift: Array | None = None
    value_shift: Array | None = None
    bounded: bool = static(default=False)
    squared: bool = static(default=False)
    outer: bool = static(default=False)
    op = "moments"

    def _per_sample(self, total: Array) -> Array:
        """Restores the reduced axes of ``total``, so that it broadcasts against the samples."""
        return jnp.expand_dims(total, self.axes) if total.ndim else total

    def _weighted(self, values: Array, exponent: Array) -> Array:
        if self.weights is None:
            return values
        values = times(values, self.weights) if self.squared else values
        if self.bounded:
            return times(values, self.weights)
        return weighted(values, self.weights, self._per_sample(exponent))

    def _sum(self, values: Array, exponent: Array) -> Array:
        return jnp.sum(self._weighted(values, exponent), self.axes)

    def _weight(self, exponent: Array) -> Array:
        if self.weights is None:
            count = math.prod(self.x.shape[axis] for axis in self.axes)
            return jnp.asarray(float(count), self.x.real.dtype)
        return self._sum(jnp.ones(self.x.shape, self.x.real.dtype), exponent)

    def _mean(self, divisor: Array, exponent: Array) -> Array:
        first_pass = self._sum(self.x, exponent) / divisor.astype(self.x.dtype)
        # A second pass corrects the rounding error of the first sum, so that constant samples have
        # a variance of exactly zero.
        error = self._sum(self.x - self._per_sample(first_pass), exponent) / divisor.astype(
            self.x.dtype
        )
        return first_pass + jnp.where(jnp.isfinite(first_pass), error, 0)

    def _squares(self, centred: Array, unit: Array) -> tuple[Array, Array]:
        """Returns the weighted sum of squared deviations, as a value and a binary exponent.

        ``unit`` is the binary exponent by which the weights are scaled.
        """
        if self.weights is None:
            # Take the scale from the samples, so that XLA need not store the deviations. Rounding
            # keeps a nonzero deviation from being very much smaller than the samples.
            sizes = abs(self.x)
        else:
            roots = self.weights if self.squared else jnp.sqrt(abs(self.weights))
            sizes = abs(centred) + (0 if self.within is None else jnp.sqrt(abs(self.within)))
            sizes *= scaled(roots, -self._per_sample(unit >> 1))
        exponent = exponent_of(jnp.sum(sizes, self.axes))
        each = self._per_sample(exponent)
        centred = scaled(centred, -each) if self.weights is None else _scaled_down(centred, each)
        left = self._weighted(centred, unit)
        if self.outer:
            return _inner_products(left, centred.conj()), exponent[:, None] + exponent[None]
        squares = (left * centred.conj()).real
        if self.within is not None:
            squares += scaled(self._weighted(scaled(self.within, -each), unit), -each)
        return jnp.sum(squares, self.axes), 2 * exponent

    def record(self) -> Array:
        """Returns the record of moments. If the total weight is zero, so are mean and variance."""
        unit = jnp.int32(0)
        if self.weights is not None and not self.bounded:
            unit = weight_exponent(self.weights, self.axes)
        weight = self._weight(unit)
        divisor = jnp.where(weight == 0, 1, weight)
        mean = self._mean(divisor, unit)
        squares, exponent = self._squares(self.x - self._per_sample(mean), unit)
        shifts = [0 if s is None else s for s in (self.weight_shift, self.value_shift)]
        means = mean[:, None] if self.outer else mean, mean
        variance = squares / divisor.astype(squares.dtype)
        fields = shifts[0] * (1 + self.squared), shifts[1], weight, *means, variance
        return stack(*fields, unit, exponent, dtype=self.x.dtype)

    def unpack(self, record: Array) -> SpreadResult:
        first = record[0] if self.outer else record
        weight_shift, value_shift, weight, unit = (first[..., i].real for i in (0, 1, 2, 6))
        variance = record[..., 5] if self.outer else record[..., 5].real
        own = exponent_of(variance)
        variance, whole = scaled(variance, -own), own + record[..., 7].real.astype(jnp.int32)
        limit = -lowest_exponent(record.dtype)
        exponent = jnp.where(variance == 0, 0, jnp.clip(whole >> 1, -limit, limit))
        deviation = scaled(variance, whole - exponent)
        if self.outer:
            deviation, exponent = scaled(deviation, exponent), jnp.int32(0)
        # Clip the weight's exponent to the dtype's range, and move the excess into the weight.
        unit = unit.astype(jnp.int32)
        clipped = jnp.clip(unit, -limit, limit)
        weight = scaled(weight, unit - clipped)
        return SpreadResult(
            weight_shift, value_shift, clipped, exponent, weight, first[..., 4], deviation
        )

    def residual(self, result: SpreadResult) -> SpreadResult:
        x, weights = self.x, self.weights
        if self.value_shift is not None:
            x = times(x, self._per_sample(rescale(self.value_shift, result.value_shift)))
        if weights is not None and self.weight_shift is not None:
            shift = result.weight_shift / (1 + self.squared)
            weights = times(weights, self._per_sample(rescale(self.weight_shift, shift)))
        return dataclasses.replace(self, x=x, weights=weights)._residual(result)

    def _residual(self, result: SpreadResult) -> SpreadResult:
        """Returns the residual, for samples and weights that are in the units of ``result``."""
        unit = result.weight_exponent
        weight = jnp.broadcast_to(self._weight(unit), result.scaled_weight.shape)
        share = 1 / jnp.where(result.scaled_weight == 0, 1, result.scaled_weight)
        centred = self.x - self._per_sample(result.mean)
        if self.outer:
            excess = _inner_products(self._weighted(centred, unit), centred.conj())
            excess -= times(result.deviation, weight)
        else:
            exponent = self._per_sample(result.exponent)
            squares = _square(centred, exponent) - self._per_sample(result.deviation)
            if self.within is not None:
                squares += scaled(self.within, -exponent)
            excess = self._sum(squares, unit)
        if self.weights is None or self.bounded:  # The sums above were not scaled by `unit`.
            share, weight = scaled(share, -unit), scaled(weight, -unit)
        mean = times(self._sum(centred, unit), share)
        return SpreadResult(None, None, None, None, weight, mean, times(excess, share))
