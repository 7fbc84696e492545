"""Computes R-hat and the effective sample size (ESS) of Markov chains.

Each rank summarises its chains by their means and autocovariances. The caller merges these
summaries over the ranks, and ``Mixing`` turns the result into the diagnostics.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._arrays.scaling import exponent_of, scaled
from .._ops import sorting
from .._summaries.records import ScaledResult, ScaledSum, Total
from .._summaries.spread import Spread, SpreadResult

# Each half of a split chain needs two draws to have a variance.
MIN_DRAWS = 4


def split_chains(x: Array) -> Array:
    """Splits each chain into two halves, dropping the middle draw if the length is odd."""
    draws = x.shape[1]
    parts = [
        lax.slice_in_dim(x, start, start + draws // 2, axis=1) for start in (0, draws - draws // 2)
    ]
    return lax.concatenate(parts, 0)


def _fft_length(draws: int, lags: int) -> int:
    """Returns a length at which no lag wraps around in the FFT's circular correlation.

    The length is 4, 5 or 6 times a power of two, for which the FFT is fast.
    """
    needed = draws + lags - 1
    return min(factor << (-(-needed // factor) - 1).bit_length() for factor in (4, 5, 6))


def summed_autocovariance(centred: Array, lags: int) -> Array:
    """Returns the autocovariances at the first ``lags`` lags, summed over the chains.

    ``centred`` has the shape (chains, draws, ...), and the result has the shape (lags, ...).
    """
    draws = centred.shape[1]
    if lags == 1:
        return jnp.sum((centred * centred.conj()).real, (0, 1))[None] / draws
    length = _fft_length(draws, lags)
    parts = [centred.real, centred.imag] if jnp.iscomplexobj(centred) else [centred]
    spectra = [jnp.fft.rfft(part, length, axis=1) for part in parts]
    power = sum(jnp.sum(spectrum.real**2 + spectrum.imag**2, 0) for spectrum in spectra)
    return jnp.fft.irfft(jnp.asarray(power), length, axis=0)[:lags] / draws


def summed_cross_covariance(x: Array, real: Array, lags: int) -> Array:
    """Like ``summed_autocovariance``, for two series. Positive and negative lags are averaged."""
    if jnp.iscomplexobj(x):
        return lax.complex(*(summed_cross_covariance(a, real, lags) for a in (x.real, x.imag)))
    length = _fft_length(x.shape[1], lags)
    left, right = (jnp.fft.rfft(series, length, axis=1) for series in (x, real))
    power = jnp.sum(left.real * right.real + left.imag * right.imag, 0)
    return jnp.fft.irfft(power, length, axis=0)[:lags] / x.shape[1]


def _lags(chains: Array, max_lag: int | None) -> int:
    return chains.shape[1] if max_lag is None else min(chains.shape[1], max_lag + 1)


def centre(chains: Array) -> tuple[Array, Array]:
    """Returns each chain's mean, and the chains minus their means."""
    draws, first = chains.shape[1], lax.slice_in_dim(chains, 0, 1, axis=1)
    # Subtract the first draw before summing. The subtraction is exact for a constant chain, and for
    # a small spread around a large mean.
    offsets = chains - first
    mean_offset = jnp.sum(offsets, 1, keepdims=True) / draws
    return lax.squeeze(first + mean_offset, [1]), offsets - mean_offset


def scaled_to_one(centred: Array) -> tuple[Array, Array]:
    """Returns the chains divided by a power of two near their mean size, and its exponent."""
    exponent = exponent_of(jnp.sum(abs(centred), (0, 1)) / max(math.prod(centred.shape[:2]), 1))
    return scaled(centred, -exponent), exponent


def summary(chains: Array, max_lag: int | None) -> tuple[Spread, ScaledSum]:
    """Returns the summaries of this rank's chains, which ``Mixing.of`` takes once merged."""
    means, centred = centre(chains)
    centred, exponent = scaled_to_one(centred)
    sums = summed_autocovariance(centred, _lags(chains, max_lag))
    return Spread(means, (0,)), ScaledSum(sums, 2 * exponent)


def summary_of_scores(chains: Array, max_lag: int | None) -> Total:
    """Returns the summary of this rank's chains, which ``Mixing.of_scores`` takes once merged.

    ``chains`` must be normal scores or indicators, of shape (chains, draws). They need no scaling,
    so the summary holds plain sums, which compile much faster: the number of chains, the sums of
    ``mean`` and ``mean - 1`` over the chains, the sums of their squares, and then the
    autocovariances. The sums about 1 serve an indicator that is nearly always 1, for which the sums
    about 0 would cancel.
    """
    (means, centred), lags = centre(chains), _lags(chains, max_lag)
    powers = jnp.stack([jnp.ones_like(means), means, means - 1, means**2, (means - 1) ** 2]).sum(1)
    return Total(jnp.concatenate([powers, summed_autocovariance(centred, lags)]))


class Mixing(NamedTuple):
    """The variances within and between the chains of all ranks, from which R-hat and ESS follow.

    The variances are scaled by powers of two, to keep them within the range of their dtype. The
    argument ``draws`` of the methods is the length of each chain.

    Attributes:
        chains: The number of chains.
        autocovariance: The autocovariance at each lag, averaged over the chains.
        between: The variance of the chains' means, with ddof 0.
        gap: The unit of ``between`` is ``4**gap`` times the unit of ``autocovariance``. None means
            that the units are the same.
    """

    chains: Array
    autocovariance: Array
    between: Array
    gap: Any = None

    @staticmethod
    def of(means: SpreadResult, sums: ScaledResult) -> "Mixing":
        within_exponent = sums.exponent[0] >> 1
        exponent = jnp.maximum(within_exponent, means.magnitude)
        chains = means.weight
        return Mixing(
            chains, sums.value / chains, means.variance_in(exponent), exponent - within_exponent
        )

    @staticmethod
    def of_scores(sums: Array) -> "Mixing":
        means = sums / sums[0]
        about_zero, about_one = means[3:5] - means[1:3] ** 2
        between = jnp.where(means[3] <= means[4], about_zero, about_one)
        return Mixing(sums[0], means[5:], jnp.maximum(between, 0))

    def _rescaled(self, x: Array, power: int) -> Array:
        return x if self.gap is None else scaled(x, power * self.gap)

    def _variances(self, draws: Any) -> tuple[Array, Array]:
        """Returns the variance within the chains, and the estimate of the total variance.

        The first is in the unit of ``autocovariance``, and the second in the unit of ``between``.
        """
        pooled = self.autocovariance[0]
        between = self.between * self.chains / jnp.maximum(self.chains - 1, 1)
        return pooled * (draws / (draws - 1)), self._rescaled(pooled, -2) + between

    def pooled_variance(self) -> Array:
        """Returns the variance of all draws, with ddof 0, in the unit of ``between``."""
        return self._rescaled(self.autocovariance[0], -2) + self.between

    def r_hat(self, draws: Any) -> Array:
        within, total = self._variances(draws)
        constant = total == 0
        ratio = jnp.where(constant, 1, total) / jnp.where(constant, 1, within)
        return self._rescaled(jnp.sqrt(ratio), 1)

    def _autocorrelation(self, draws: Any) -> Array:
        within, total = self._variances(draws)
        rho = 1 - self._rescaled(within - self.autocovariance, -2) / jnp.where(total == 0, 1, total)
        return jnp.where(lax.broadcasted_iota(int, rho.shape, 0) == 0, 1, rho)

    def ess(self, draws: Any) -> Array:
        total, count = self._variances(draws)[1], self.chains * draws
        tau = _autocorrelation_time(self._autocorrelation(draws), draws)
        tau = jnp.maximum(tau, 1 / jnp.log10(count))
        return jnp.where(jnp.isnan(total), jnp.nan, count / jnp.where(total == 0, 1, tau))

    def beyond_last_lag(self, draws: Any) -> Array:
        """Returns the most that the missing lags could add to Geyer's sum of autocorrelations.

        The sum is over decreasing pairs, so no missing pair exceeds the smallest known pair.
        """
        rho = self._autocorrelation(draws)
        pairs = rho[0:-1:2] + rho[1::2]
        return jnp.maximum(jnp.min(pairs, 0, initial=2), 0) * jnp.maximum(draws - len(rho), 0)


def _autocorrelation_time(rho: Array, draws: Any) -> Array:
    """Returns the integrated autocorrelation time, by Geyer's initial monotone sequence.

    The autocorrelations ``rho`` are summed in pairs of an even and an odd lag. The sum stops at the
    first pair that is not positive, and each pair is capped at the value of the pair before.
    """
    rho = jnp.pad(rho, [(0, 2 + len(rho) % 2)] + [(0, 0)] * (rho.ndim - 1))
    evens, pairs = rho[0::2], rho[0::2] + rho[1::2]
    index = lax.broadcasted_iota(int, pairs.shape, 0)
    stop = jnp.argmax((pairs <= 0) | (2 * index + 4 >= draws), 0)
    monotone = sorting.cummin(pairs)
    # Add the even lag of the first omitted pair once. This improves the estimate for antithetic
    # chains, whose autocorrelations alternate in sign.
    last = (index == stop) & ((evens > 0) | (pairs >= 0))
    return jnp.sum(jnp.where(index < stop, 2 * monotone, jnp.where(last, evens, 0)), 0) - 1
