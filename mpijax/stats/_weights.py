"""Normalises log weights over all ranks, and linearises weighted means.

To first order, the error of a weighted mean is the plain mean of ``w * (x - mean) / mean(w)``. The
error of these linearised samples counts the correlations of the weights and the values together.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._arrays.leaves import PyTree
from .._arrays.scaling import times
from .._ops.merges import rescale
from .._summaries.spread import Spread, SpreadResult
from ._layout import per_row


def scaled_weights(log_w: Array) -> tuple[Array, Array]:
    """Returns this rank's largest log weight, and the weights divided by the largest weight."""
    shift = jnp.max(jax.lax.stop_gradient(log_w), initial=-jnp.inf)
    return shift, jnp.exp(log_w - jnp.where(shift == -jnp.inf, 0, shift))


def without_weightless(values: PyTree, log_w: Array) -> PyTree:
    """Zeroes the samples whose log weight is ``-inf``, because their values may not be finite."""
    return jax.tree.map(lambda x: jnp.where(per_row(log_w != -jnp.inf, x), x, 0), values)


class Weights(NamedTuple):
    """This rank's weights, which are ``w * exp(shift)``, and a mask of the samples that count."""

    shift: Array
    w: Array
    mask: Array | None

    @staticmethod
    def of(log_w: Array, mask: Array | None = None) -> "Weights":
        """Takes log weights that are ``-inf`` wherever ``mask`` is False."""
        return Weights(*scaled_weights(log_w), mask)

    def summary(self) -> Spread:
        """Summarises the weights themselves."""
        counted = None if self.mask is None else self.mask.astype(self.w.dtype)
        axes = tuple(range(self.w.ndim))
        return Spread(self.w, axes, counted, value_shift=self.shift, bounded=True)

    def summary_of(self, x: Array, squared: bool = False) -> Spread:
        """Summarises samples with the weights, or with the squares of the weights.

        The result has at least the precision of the weights, because a record has the dtype of its
        samples, and must hold ``shift`` without rounding.
        """
        x = x.astype(jnp.promote_types(x.dtype, self.w.dtype))
        each, axes = per_row(self.w, x).astype(x.real.dtype), tuple(range(self.w.ndim))
        return Spread(x, axes, each, weight_shift=self.shift, bounded=True, squared=squared)

    def relative(self, merged: SpreadResult) -> Array:
        """Returns the weights divided by their mean, given the merged ``summary``."""
        return self.w * (rescale(self.shift, merged.value_shift) / merged.mean)


def relative_variance(weights: SpreadResult) -> Array:
    """Returns the variance of the weights over their squared mean, or 0 if all weights are 0."""
    return weights.variance / jnp.where(weights.mean == 0, 1, weights.mean) ** 2


def kish_ess(weights: SpreadResult) -> Array:
    """Returns Kish's effective sample size, from the merged ``Weights.summary``."""
    return jnp.where(weights.mean == 0, 0, weights.weight / (1 + relative_variance(weights)))


def linearised(x: Array, mean: Array, relative_weights: Array) -> Array:
    deviations = x - jnp.expand_dims(mean, (0, 1))
    return times(deviations, per_row(relative_weights, x)).astype(x.dtype)
