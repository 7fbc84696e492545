"""The summary behind every variance.

Weights and deviations are scaled by powers of two before they are multiplied or summed, so only a
result can leave the range of its dtype.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._arrays.scaling import exponent_of, lowest_exponent, scaled, times, weight_exponent, weighted
from .records import Axes, Summary, rescale, stack, static


def _inner_products(left: Array, right: Array) -> Array:
    """``left.T @ right``. One product adds its terms in turn, so a float32 soon stops growing."""
    rows, columns = left.shape
    block = max(4096, columns)  # so that the partial products take no more memory than the data
    whole = rows // block * block
    rest = [jax.lax.slice_in_dim(x, whole, rows) for x in (left, right)]
    total = jnp.matmul(rest[0].T, rest[1], precision="highest")
    if whole == 0:
        return total
    blocks = [x[:whole].reshape(-1, block, columns) for x in (left, right)]
    return total + jnp.einsum("bri,brj->bij", *blocks, precision="highest").sum(0)


def _in_units(x: Array, exponent: Array) -> Array:
    """``x / 2**exponent``. Only a sample without weight can overflow, and then counts as zero."""
    y = scaled(x, -exponent)
    return jnp.where(jnp.isinf(y) & jnp.isfinite(x), 0, y)


@jax.custom_jvp
def _square(x: Array, exponent: Array) -> Array:
    """``|x|² / 2**exponent``. Its backward pass multiplies no two large or two small numbers."""
    return (_in_units(x, exponent) * x.conj()).real


_square.defjvps(lambda dot, _, x, exponent: 2 * (_in_units(x, exponent) * dot.conj()).real, None)


class SpreadResult(NamedTuple):
    """The variance, with ddof 0, is ``deviation * 2**exponent``.

    Both factors are near the standard deviation, so the derivatives by ``deviation`` are within
    range whenever those of the variance or of its root are. A matrix has the exponent zero.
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
        """The exponent of the standard deviation."""
        return jnp.where(self.deviation == 0, lowest_exponent(self.deviation.dtype), self.exponent)

    def variance_in(self, exponent: Array) -> Array:
        """The variance of the samples over ``2**exponent``, which is at least ``magnitude``."""
        step = self.exponent - 2 * exponent
        # A zero has no scale, and a huge factor would make NaN of its zero gradient.
        return scaled(self.deviation, jnp.where(self.deviation == 0, jnp.minimum(step, 64), step))

    def root(self, factor: Array) -> Array:
        """The root of ``variance * factor``."""
        return scaled(jnp.sqrt(scaled(self.deviation, -self.exponent) * factor), self.exponent)


class Spread(Summary):
    """The weight, mean and variance of samples.

    ``weights`` has the dimensions of ``x`` and is in units of ``exp(weight_shift)``; ``x`` is in
    units of ``exp(value_shift)``. ``bounded`` weights have a largest of 1, so they need no scaling;
    with ``squared`` too, their squares count. A sample may stand for a group with variance
    ``within``. With ``outer``, ``x`` is (samples, variables) and the variance is their covariance
    matrix.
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

    def _each(self, total: Array) -> Array:
        """For each of the samples that it sums up."""
        return jnp.expand_dims(total, self.axes) if total.ndim else total

    def _weighted(self, values: Array, exponent: Array) -> Array:
        if self.weights is None:
            return values
        values = times(values, self.weights) if self.squared else values
        if self.bounded:
            return times(values, self.weights)
        return weighted(values, self.weights, self._each(exponent))

    def _sum(self, values: Array, exponent: Array) -> Array:
        return jnp.sum(self._weighted(values, exponent), self.axes)

    def _weight(self, exponent: Array) -> Array:
        if self.weights is None:
            count = math.prod(self.x.shape[axis] for axis in self.axes)
            return jnp.asarray(float(count), self.x.real.dtype)
        return self._sum(jnp.ones(self.x.shape, self.x.real.dtype), exponent)

    def _mean(self, divisor: Array, exponent: Array) -> Array:
        rough = self._sum(self.x, exponent) / divisor.astype(self.x.dtype)
        # A second pass recovers what the first sum rounded away, so constants have no variance.
        error = self._sum(self.x - self._each(rough), exponent) / divisor.astype(self.x.dtype)
        return rough + jnp.where(jnp.isfinite(rough), error, 0)

    def _squares(self, centred: Array, unit: Array) -> tuple[Array, Array]:
        """Their weighted sum, and its exponent."""
        if self.weights is None:  # Deviations are not far below this, and XLA need not store them.
            sizes = abs(self.x)
        else:
            roots = self.weights if self.squared else jnp.sqrt(abs(self.weights))
            sizes = abs(centred) + (0 if self.within is None else jnp.sqrt(abs(self.within)))
            sizes *= scaled(roots, -self._each(unit >> 1))
        exponent = exponent_of(jnp.sum(sizes, self.axes))
        each = self._each(exponent)
        centred = scaled(centred, -each) if self.weights is None else _in_units(centred, each)
        left = self._weighted(centred, unit)
        if self.outer:
            return _inner_products(left, centred.conj()), exponent[:, None] + exponent[None]
        squares = (left * centred.conj()).real
        if self.within is not None:
            squares += scaled(self._weighted(scaled(self.within, -each), unit), -each)
        return jnp.sum(squares, self.axes), 2 * exponent

    def record(self) -> Array:
        """Without any weight, the mean and variance are zero."""
        unit = jnp.int32(0)
        if self.weights is not None and not self.bounded:
            unit = weight_exponent(self.weights, self.axes)
        weight = self._weight(unit)
        divisor = jnp.where(weight == 0, 1, weight)
        mean = self._mean(divisor, unit)
        squares, exponent = self._squares(self.x - self._each(mean), unit)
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
        # What the weight's exponent cannot hold stays in the weight.
        unit = unit.astype(jnp.int32)
        held = jnp.clip(unit, -limit, limit)
        weight = scaled(weight, unit - held)
        return SpreadResult(
            weight_shift, value_shift, held, exponent, weight, first[..., 4], deviation
        )

    def residual(self, result: SpreadResult) -> SpreadResult:
        x, weights = self.x, self.weights
        if self.value_shift is not None:
            x = times(x, self._each(rescale(self.value_shift, result.value_shift)))
        if weights is not None and self.weight_shift is not None:
            shift = result.weight_shift / (1 + self.squared)
            weights = times(weights, self._each(rescale(self.weight_shift, shift)))
        return dataclasses.replace(self, x=x, weights=weights)._residual(result)

    def _residual(self, result: SpreadResult) -> SpreadResult:
        """For samples that have the result's shifts."""
        unit = result.weight_exponent
        weight = jnp.broadcast_to(self._weight(unit), result.scaled_weight.shape)
        share = 1 / jnp.where(result.scaled_weight == 0, 1, result.scaled_weight)
        centred = self.x - self._each(result.mean)
        if self.outer:
            excess = _inner_products(self._weighted(centred, unit), centred.conj())
            excess -= times(result.deviation, weight)
        else:
            exponent = self._each(result.exponent)
            squares = _square(centred, exponent) - self._each(result.deviation)
            if self.within is not None:
                squares += scaled(self.within, -exponent)
            excess = self._sum(squares, unit)
        if self.weights is None or self.bounded:  # nothing was scaled
            share, weight = scaled(share, -unit), scaled(weight, -unit)
        mean = times(self._sum(centred, unit), share)
        return SpreadResult(None, None, None, None, weight, mean, times(excess, share))
