"""Estimates tau, the factor by which correlations increase the variance of the mean of chains.

There are three estimators, and each is used where it is accurate:

- Geyer's sum of the autocorrelations of split chains, as in ArviZ, serves long chains.
- The same sum over the means of blocks of draws serves when ``max_lag`` has cut that sum off.
- The scatter of the chains' means serves short chains. It has no bias at any length, but it is
  noisy if there are few chains.

The weights of the estimators change linearly, so that tau has no jump where two estimators meet.
``draws`` is the length of each chain, and may be traced.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._arrays.scaling import scaled
from .._summaries.records import ScaledResult, ScaledSum, Total
from .._summaries.spread import SpreadResult
from ._layout import along_draws
from ._mixing import MIN_DRAWS, Mixing, summed_autocovariance

# A chain is divided into at most this many blocks of consecutive draws.
BLOCKS = 64

# Each pair holds the values at which the chains' means begin to count, and at which they count
# fully. Geyer's sum is too small for few draws. For many chains that are only a few times longer
# than tau, Geyer's sum is too large, because no noise ends it.
_FEW_DRAWS = (48, 24)
_FEW_CORRELATION_TIMES = (32, 16)
_MANY_CHAINS = (8, 24)


def block_length(draws: Any) -> Any:
    """Returns the smallest power of two for which ``BLOCKS`` blocks hold all the draws."""
    if isinstance(draws, int):
        return 1 << (max(draws - 1, 0) // BLOCKS).bit_length()
    return jnp.int32(1) << (32 - lax.clz(jnp.maximum(draws - 1, 0) // BLOCKS))


def summary_of_blocks(sums: Array, draws: Any, exponent: Array) -> ScaledSum:
    """Returns the autocovariances of the means of the full blocks, summed over the chains.

    ``sums`` has the shape (chains, blocks, ...). It holds each block's sum of deviations from the
    chain's mean, in units of ``2**exponent``.
    """
    length, blocks = block_length(draws), sums.shape[1]
    full = draws // length
    means = jnp.where(along_draws(jnp.arange(blocks) < full, sums), sums / length, 0)
    return ScaledSum(summed_autocovariance(means, blocks) * blocks / full, 2 * exponent)


def summary_of_weights(weights: Array) -> Total:
    """Sums the total weights of the chains, and their squares. Axis 0 runs over the chains."""
    totals = weights.sum(range(1, weights.ndim))
    return Total(jnp.stack([totals.sum(), (totals**2).sum()]))


class Variance(NamedTuple):
    """A variance with ddof 0, which equals ``value * 4**exponent``."""

    value: Array
    exponent: Array

    @staticmethod
    def of(spread: SpreadResult) -> "Variance":
        return Variance(spread.variance_in(spread.magnitude), spread.magnitude)

    @staticmethod
    def pooled(means: SpreadResult, sums: ScaledResult) -> "Variance":
        """Returns the variance of all draws, from the arguments of ``Mixing.of``."""
        mixing = Mixing.of(means, sums)
        return Variance(mixing.pooled_variance(), (sums.exponent[0] >> 1) + mixing.gap)

    def root(self, factor: Array) -> Array:
        """Returns ``sqrt(variance * factor)``, whose derivative at zero is zero and not infinite.

        Equal weights and constant samples both have a variance of zero.
        """
        square = self.value * factor.astype(self.value.dtype)
        root = jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))
        return scaled(root, self.exponent)

    def share_of(self, whole: "Variance") -> Array:
        """Returns ``self / whole``, which must not be much larger than 1."""
        ratio = self.value / jnp.where(whole.value == 0, 1, whole.value)
        return scaled(ratio, 2 * (self.exponent - whole.exponent))


def _ramp(x: Any, ends: tuple[float, float]) -> Array:
    """Returns 0 at the first end and 1 at the second end, and interpolates between the ends."""
    return jnp.clip((x - ends[0]) / (ends[1] - ends[0]), 0, 1)


def _from_blocks(
    draws: Array, variance: Variance, means: SpreadResult, sums: ScaledResult, full: Any
) -> Array:
    """Returns tau from the correlation time of the means of ``full`` blocks in each chain."""
    chains, blocks = means.weight, jnp.maximum(full, 2).astype(draws.dtype)
    tau_of_blocks = jnp.maximum(chains * blocks / Mixing.of(means, sums).ess(blocks), 1)
    share = Variance.pooled(means, sums).share_of(variance)
    return share * tau_of_blocks * (chains * draws - 1) / (chains * blocks - 1)


def correlation_time(
    draws: Any,
    variance: Variance,
    means: SpreadResult,
    halves: Mixing | None,
    blocks: ScaledResult | None,
    weight_sums: Array | None = None,
) -> Array:
    """Returns tau, from the merged summaries of all ranks.

    Args:
        draws: The number of draws in each chain.
        variance: The variance of all draws.
        means: The spread of the chains' means.
        halves: The split chains, or None if the chains are too short to split.
        blocks: The merged ``summary_of_blocks``, or None if ``halves`` has all the lags.
        weight_sums: The merged ``summary_of_weights``, if the draws stem from weighted draws.
    """
    dtype, chains = variance.value.dtype, means.weight
    length = jnp.asarray(draws).astype(dtype)
    count = chains * length
    tau = jnp.where(chains > 1, 1, length)
    if halves is not None:
        half = jnp.maximum(jnp.asarray(draws // 2).astype(dtype), 2)
        summed = halves.chains * half / halves.ess(half)
        if blocks is not None:
            length_of_block = block_length(draws)
            full = draws // length_of_block
            # The draws beyond the last full block make the mean more precise than the blocks show.
            blocked = _from_blocks(length, variance, means, blocks, full) * (
                full * length_of_block / length
            )
            summed += jnp.minimum(halves.beyond_last_lag(half) / summed, 1) * (blocked - summed)
        # An odd chain loses its middle draw to the split, and ArviZ counts only the other draws.
        tau = jnp.where(draws < MIN_DRAWS, tau, summed * length / (2 * half))

    # Count the chains by Kish's formula, because a chain without weight adds no degree of freedom.
    effective = chains if weight_sums is None else weight_sums[0] ** 2 / weight_sums[1]
    effective = lax.convert_element_type(effective, dtype)
    many, bessel = _ramp(effective, _MANY_CHAINS), effective / jnp.maximum(effective - 1, 1)
    scatter = Variance.of(means).share_of(variance) * (count - 1) / chains * bessel
    # The means of few chains may agree by chance, so those means can only raise the estimate.
    scatter = jnp.maximum(scatter, jnp.maximum((1 - many) * jnp.maximum(tau, 1), 1 / count))
    weight = jnp.maximum(
        _ramp(length, _FEW_DRAWS), many * _ramp(length / tau, _FEW_CORRELATION_TIMES)
    )
    tau = jnp.where(variance.value == 0, 1, tau + weight * (scatter - tau))
    return jnp.where(jnp.isnan(variance.value), jnp.nan, tau)
