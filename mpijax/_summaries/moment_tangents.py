"""The derivatives of a total weight W, a weighted mean m and a weighted variance V.

For samples x with weights w, each of which may stand for a group with the variance v,

    dW = sum(dw)
    dm = sum(dw * (x - m) + w * dx) / W
    dV = sum(dw * (|x - m|² + v - V) + 2 * w * Re(conj(x - m) * dx) + w * dv) / W

The coefficients are kept as mantissas and exponents, so that a derivative that fits its dtype does
not overflow or underflow on the way, in forward or reverse mode. They are differentiable functions
of the samples and the results, which makes higher derivatives right too.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._arrays.scaling import multiplied, split_exponent, times, with_common_exponent
from .records import Axes, ScaledResult


class Perturbation(NamedTuple):
    """This rank's samples and their tangents. A tangent of None is zero.

    The methods return this rank's terms of the sums above. Their arguments are the moments of the
    samples of all ranks, and ``total`` is the divisor W.

    Attributes:
        axes: The axes along which the samples lie.
        x: The samples.
        dx: The tangent of the samples.
        weights: Factors whose product is the weight of each sample.
        dw: The tangent of the weights, once it is multiplied by ``dw_factors``.
        dw_factors: See ``dw``.
        within: The variance v of each group, or None for single samples.
        dv: The tangent of that variance.
    """

    axes: Axes
    x: Array
    dx: Array | None
    weights: tuple[Array, ...] = ()
    dw: Array | None = None
    dw_factors: tuple[Array, ...] = ()
    within: ScaledResult | None = None
    dv: Array | None = None

    def _per_sample(self, total: Any) -> Array:
        return jnp.expand_dims(total, self.axes) if jnp.ndim(total) else total

    def _sum(self, terms: list[Array], dtype: Any) -> Array:
        return jnp.sum(sum(terms, jnp.zeros(self.x.shape, dtype)), self.axes)

    def of_weight(self, exponent: Any = 0) -> Array:
        """Returns dW / 2**exponent."""
        terms, step = [], -self._per_sample(exponent)
        if self.dw is not None:
            terms.append(multiplied(self.dw, *self.dw_factors, exponent=step))
        return self._sum(terms, self.x.real.dtype)

    def of_mean(self, mean: Array, total: ScaledResult) -> Array:
        """Returns dm."""
        terms, step = [], -self._per_sample(total.exponent)
        if self.dx is not None:
            terms.append(multiplied(self.dx, *self.weights, exponent=step))
        if self.dw is not None:
            centred = self.x - self._per_sample(mean)
            terms.append(multiplied(self.dw, centred, *self.dw_factors, exponent=step))
        return times(self._sum(terms, self.x.dtype), 1 / total.value)

    def of_variance(
        self, mean: Array, variance: ScaledResult, total: ScaledResult, exponent: Any = 0
    ) -> Array:
        """Returns dV / 2**exponent."""
        centred = self.x - self._per_sample(mean)
        terms, step = [], -self._per_sample(total.exponent + exponent)
        if self.dx is not None:
            terms.append(multiplied(self.dx, centred.conj(), *self.weights, exponent=step + 1).real)
        if self.dv is not None:
            terms.append(multiplied(self.dv, *self.weights, exponent=step))
        if self.dw is not None:
            mantissa, size = split_exponent(centred)
            parts = [
                ((mantissa * mantissa.conj()).real, 2 * size),
                (-self._per_sample(variance.value), self._per_sample(variance.exponent)),
            ]
            if self.within is not None:
                parts.append((self.within.value, self.within.exponent))
            values, unit = with_common_exponent(*parts)
            excess = sum(values[1:], values[0])
            terms.append(multiplied(self.dw, excess, *self.dw_factors, exponent=step + unit))
        return times(self._sum(terms, self.x.real.dtype), 1 / total.value)
