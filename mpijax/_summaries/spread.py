"""The summary of weight, mean and variance, on which every variance in mpijax is built.

Weights and deviations are scaled by powers of two before they are multiplied or summed. So an
intermediate value cannot overflow or underflow unless the final result does.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._arrays.scaling import (
    exponent_of,
    lowest_exponent,
    multiplied,
    scaled,
    scaled_far,
    times,
    weight_exponent,
    weighted,
)
from .._arrays.shortcuts import with_shortcut
from .._ops.merges import rescale
from .._primitive.modes import strict_modes_off
from .._spmd.axes import AnyComm
from .merging import merge
from .moment_tangents import Perturbation
from .records import Axes, ScaledResult, Summary, Total, stack, static, unless_zero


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


def _nearest_to_zero(x: Array, axes: Axes) -> Array:
    """Returns the number nearest to zero in the range of ``x``, which must not be empty."""
    if jnp.iscomplexobj(x):
        return jax.lax.complex(_nearest_to_zero(x.real, axes), _nearest_to_zero(x.imag, axes))
    return jnp.clip(0, x.min(axes), x.max(axes))


class SpreadResult(NamedTuple):
    """The merged result of a ``Spread``.

    The variance, with ddof 0, is ``deviation * 2**exponent``. Both factors are near the standard
    deviation. So derivatives with respect to ``deviation`` are within the dtype's range whenever
    the derivatives of the variance or of the standard deviation are.

    Attributes:
        weight_shift: The weight is in units of ``exp(weight_shift)``.
        value_shift: The samples behind the mean and variance are in units of ``exp(value_shift)``.
        weight_exponent: The binary exponent of the total weight.
        exponent: The binary exponent of the variance.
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
            Its exponent is even. Such a summary has no ``tangent``.
        weight_shift: The logarithm of the unit of the weights. None means 0.
        value_shift: The logarithm of the unit of the samples. None means 0.
        bounded: Whether the largest weight is 1, so that the weights need no scaling.
        squared: Whether to weight by the squares of ``weights``. It requires ``bounded``.
        outer: Whether to compute a covariance matrix. Then ``x`` is (samples, variables).
    """

    x: Array
    axes: Axes = static()
    weights: Array | None = None
    within: ScaledResult | None = None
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
            sizes = abs(centred)
            if self.within is not None:
                sizes += scaled(jnp.sqrt(abs(self.within.value)), self.within.exponent >> 1)
            sizes *= scaled(roots, -self._per_sample(unit >> 1))
        exponent = exponent_of(jnp.sum(sizes, self.axes))
        each = self._per_sample(exponent)
        centred = scaled(centred, -each) if self.weights is None else _scaled_down(centred, each)
        left = self._weighted(centred, unit)
        if self.outer:
            return _inner_products(left, centred.conj()), exponent[:, None] + exponent[None]
        squares = (left * centred.conj()).real
        if self.within is not None:
            assert self.weights is not None
            steps = self.within.exponent - 2 * each - self._per_sample(unit)
            squares += multiplied(
                jnp.ones_like(squares), self.within.value, self.weights, exponent=steps
            )
        return jnp.sum(squares, self.axes), 2 * exponent

    def record(self) -> Array:
        """Returns the record of moments. If the total weight is zero, so is the variance."""
        if self.weights is not None or self.outer or self.value_shift is not None:
            return self._general_record()
        return with_shortcut(self.x.size, self._unscaled_record, self._general_record)

    def _unscaled_record(self) -> tuple[Array, Array]:
        """Takes two passes and scales nothing, so it needs a variance of moderate size."""
        # Summing the differences from the first sample keeps a large mean from costing precision,
        # unless that sample is an outlier.
        first = self.x[tuple(slice(1 if i in self.axes else None) for i in range(self.x.ndim))]
        count = self._weight(jnp.int32(0))
        mean = first + jnp.sum(self.x - first, self.axes, keepdims=True) / count
        centred = self.x - mean
        variance = jnp.sum((centred * centred.conj()).real, self.axes) / count
        is_typical = jnp.squeeze(abs(first - mean), self.axes) < 8 * jnp.sqrt(variance)
        mean, limit = jnp.squeeze(mean, self.axes), math.sqrt(jnp.finfo(variance.dtype).max)
        record = stack(0, 0, count, mean, mean, variance, 0, 0, dtype=self.x.dtype)
        return record, is_typical & (variance > 1 / limit) & (variance < limit)

    def _general_record(self) -> Array:
        unit = jnp.int32(0)
        if self.weights is not None and not self.bounded:
            unit = weight_exponent(self.weights, self.axes)
        weight = self._weight(unit)
        divisor = jnp.where(weight == 0, 1, weight)
        mean = self._mean(divisor, unit)
        squares, exponent = self._squares(self.x - self._per_sample(mean), unit)
        if self.weights is not None and not (self.bounded or self.outer) and self.x.size:
            # Without weight any mean is valid, but derivatives by the weights are expanded around
            # the mean (see stats/_running_moments.py). They would cancel if it were far away.
            mean += jnp.where(weight == 0, _nearest_to_zero(self.x, self.axes), 0)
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
        if self.outer:  # Each variable contributes a factor, so that `tangent` can scale columns.
            halves = jnp.diagonal(exponent) >> 1
            exponent = halves[:, None] + halves[None]
        # A standard deviation above the dtype's largest power of two overflows here. `scaled` would
        # cap the factor instead, and give a finite result that is too small.
        deviation = scaled_far(variance, whole - exponent)
        # Clip the weight's exponent to the dtype's range, and move the excess into the weight.
        unit = unit.astype(jnp.int32)
        clipped = jnp.clip(unit, -limit, limit)
        weight = scaled(weight, unit - clipped)
        return SpreadResult(
            weight_shift, value_shift, clipped, exponent, weight, first[..., 4], deviation
        )

    def tangent(self, dots: "Spread", result: SpreadResult) -> SpreadResult:
        change = self._perturbation(dots, result)
        is_empty = result.scaled_weight == 0
        total = ScaledResult(
            jnp.where(is_empty, 0, result.weight_exponent),
            jnp.where(is_empty, 1, result.scaled_weight),
        )
        weight = jnp.broadcast_to(change.of_weight(result.weight_exponent), total.value.shape)
        if self.outer:
            deviation = _covariance_tangent(change, result, total)
        else:
            variance = ScaledResult(result.exponent, result.deviation)
            deviation = change.of_variance(result.mean, variance, total, result.exponent)
        mean = change.of_mean(result.mean, total)
        return SpreadResult(None, None, None, None, weight, mean, deviation)

    def _perturbation(self, dots: "Spread", result: SpreadResult) -> Perturbation:
        """Returns the samples, the weights and their tangents, in the units of ``result``."""
        x, dx, w, dw = self.x, unless_zero(dots.x), self.weights, unless_zero(dots.weights)
        if self.value_shift is not None:
            factor = self._per_sample(rescale(self.value_shift, result.value_shift))
            x, dx = times(x, factor), None if dx is None else times(dx, factor)
        if w is None:
            return Perturbation(self.axes, x, dx)
        if self.weight_shift is not None:
            shift = result.weight_shift / (1 + self.squared)
            factor = self._per_sample(rescale(self.weight_shift, shift))
            w, dw = times(w, factor), None if dw is None else times(dw, factor)
        if self.squared:
            return Perturbation(self.axes, x, dx, (w, w), dw, (2 * w,))
        return Perturbation(self.axes, x, dx, (w,), dw)


def _covariance_tangent(change: Perturbation, result: SpreadResult, total: ScaledResult) -> Array:
    """Returns this rank's term in the tangent of ``result.deviation``, which is a matrix.

    This is ``Perturbation.of_variance`` with matrix products for the sums over the samples.
    """
    centred, halves = change.x - result.mean, jnp.diagonal(result.exponent) >> 1
    # All variables have the same total weight.
    unit, share = total.exponent[:1], 1 / total.value[:1]
    tangent = jnp.zeros_like(result.deviation)
    if change.dx is not None:
        right = multiplied(centred, *change.weights, exponent=-unit - 2 * halves)
        half = scaled(_inner_products(change.dx, right.conj()), halves[None] - halves[:, None])
        tangent += half + half.conj().T
    if change.dw is not None:
        # Divide each deviation by about the root of the total weight. Keep the quotient finite, so
        # that a zero tangent does not turn into NaN.
        steps = -halves - (unit >> 1)
        highest = -lowest_exponent(centred.dtype) - exponent_of(centred)
        factors = scaled_far(centred, jnp.minimum(steps, highest))
        tangent += _inner_products(times(factors, scaled(change.dw, -(unit & 1))), factors.conj())
        tangent -= multiplied(change.dw.sum(), result.deviation, exponent=-unit)
    return times(tangent, share)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def recentred(comm: AnyComm, summary: Spread, result: SpreadResult) -> Array:
    """Returns ``result.deviation``, a weighted covariance matrix, with a more accurate derivative.

    A dominant sample is closer to the mean than the mean's rounding error, so its deviation rounds
    to zero. That does no harm to the covariance, but the derivative by that sample is proportional
    to its deviation. The derivative therefore measures the rounding error in one more allreduce.
    """
    return result.deviation


def _recentred_jvp(comm: AnyComm, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (summary, result), dots = jax.lax.stop_gradient(primals), tangents[1]
    with strict_modes_off():
        halves = jnp.diagonal(result.exponent) >> 1
        steps = -result.weight_exponent - 2 * halves
        local = multiplied(summary.x - result.mean, summary.weights, exponent=steps).sum(0)
        error = times(merge("cov", comm, Total(local)), 1 / result.scaled_weight)
        half = scaled(dots.mean[:, None] * error.conj(), halves[None] - halves[:, None])
        return recentred(comm, *primals), dots.deviation - half - half.conj().T


recentred.defjvp(_recentred_jvp)
