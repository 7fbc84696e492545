"""R-hat and the effective sample size, from what the ranks merge about their chains."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._arrays.scaling import exponent_of, scaled
from .._summaries.records import ScaledResult, ScaledSum, Total
from .._summaries.spread import Spread, SpreadResult

FEWEST_DRAWS = 4  # for halves that have a variance


def halves(x: Array) -> Array:
    """Each chain as two, without the middle draw if there is one."""
    draws = x.shape[1]
    parts = [
        lax.slice_in_dim(x, start, start + draws // 2, axis=1) for start in (0, draws - draws // 2)
    ]
    return lax.concatenate(parts, 0)


def summed_autocovariance(centred: Array, lags: int) -> Array:
    draws = centred.shape[1]
    if lags == 1:
        return jnp.sum((centred * centred.conj()).real, (0, 1))[None] / draws
    needed = draws + lags - 1  # so that no lag wraps around
    length = min(factor << (-(-needed // factor) - 1).bit_length() for factor in (4, 5, 6))
    parts = [centred.real, centred.imag] if jnp.iscomplexobj(centred) else [centred]
    spectra = [jnp.fft.rfft(part, length, axis=1) for part in parts]
    power = sum(jnp.sum(spectrum.real**2 + spectrum.imag**2, 0) for spectrum in spectra)
    return jnp.fft.irfft(jnp.asarray(power), length, axis=0)[:lags] / draws


def _centred(chains: Array, max_lag: int | None) -> tuple[Array, Array, int]:
    """The chains' means, the chains less those, and the number of lags."""
    draws, first = chains.shape[1], lax.slice_in_dim(chains, 0, 1, axis=1)
    moves = chains - first  # exact for a constant chain, and for a small spread on a large mean
    drift = jnp.sum(moves, 1, keepdims=True) / draws
    lags = draws if max_lag is None else min(draws, max_lag + 1)
    return lax.squeeze(first + drift, [1]), moves - drift, lags


def summary(chains: Array, max_lag: int | None) -> tuple[Spread, ScaledSum]:
    """For ``Mixing.of``."""
    means, centred, lags = _centred(chains, max_lag)
    exponent = exponent_of(jnp.sum(abs(centred), (0, 1)) / max(math.prod(chains.shape[:2]), 1))
    sums = summed_autocovariance(scaled(centred, -exponent), lags)
    return Spread(means, (0,)), ScaledSum(sums, 2 * exponent)


def summary_of_scores(chains: Array, max_lag: int | None) -> Total:
    """For ``Mixing.of_scores``. Real (chains, draws) with a spread near 1 and no larger mean need
    only plain sums, which compile much faster."""
    means, centred, lags = _centred(chains, max_lag)
    powers = jnp.stack([jnp.ones_like(means), means, means * means]).sum(1)
    return Total(jnp.concatenate([powers, summed_autocovariance(centred, lags)]))


class Mixing(NamedTuple):
    """How well all ranks' chains agree."""

    chains: Array
    autocovariance: Array  # the mean over the chains, by lag
    between: Array  # the variance of their means, with ddof 0
    gap: Any = None  # the unit of ``between`` is 4**gap times that of ``autocovariance``

    @staticmethod
    def of(means: SpreadResult, sums: ScaledResult) -> "Mixing":
        own = sums.exponent[0] >> 1
        exponent = jnp.maximum(own, means.magnitude)
        chains = means.weight
        return Mixing(chains, sums.value / chains, means.variance_in(exponent), exponent - own)

    @staticmethod
    def of_scores(sums: Array) -> "Mixing":
        means = sums / sums[0]
        return Mixing(sums[0], means[3:], jnp.maximum(means[2] - means[1] ** 2, 0))

    def _rescaled(self, x: Array, power: int) -> Array:
        return x if self.gap is None else scaled(x, power * self.gap)

    def _variances(self, draws: Any) -> tuple[Array, Array]:
        """Within the chains; and the estimate that adds ``between``, in the unit of that."""
        pooled = self.autocovariance[0]
        between = self.between * self.chains / jnp.maximum(self.chains - 1, 1)
        return pooled * (draws / (draws - 1)), self._rescaled(pooled, -2) + between

    def pooled_variance(self) -> Array:
        """Of all draws, with ddof 0, in the unit of ``between``."""
        return self._rescaled(self.autocovariance[0], -2) + self.between

    def r_hat(self, draws: Any) -> Array:
        within, total = self._variances(draws)
        constant = total == 0
        ratio = jnp.where(constant, 1, total) / jnp.where(constant, 1, within)
        return self._rescaled(jnp.sqrt(ratio), 1)

    def ess(self, draws: Any) -> Array:
        within, total = self._variances(draws)
        constant, count = total == 0, self.chains * draws
        rho = 1 - self._rescaled(within - self.autocovariance, -2) / jnp.where(constant, 1, total)
        rho = jnp.where(lax.broadcasted_iota(int, rho.shape, 0) == 0, 1, rho)
        tau = jnp.maximum(_geyer_time(rho, draws), 1 / jnp.log10(count))
        return jnp.where(jnp.isnan(total), jnp.nan, count / jnp.where(constant, 1, tau))


def _geyer_time(rho: Array, draws: Any) -> Array:
    """Sums pairs of autocorrelations while they stay positive, and keeps them from rising."""
    rho = jnp.pad(rho, [(0, 2 + len(rho) % 2)] + [(0, 0)] * (rho.ndim - 1))
    evens, pairs = rho[0::2], rho[0::2] + rho[1::2]
    index = lax.broadcasted_iota(int, pairs.shape, 0)
    stop = jnp.argmax((pairs <= 0) | (2 * index + 4 >= draws), 0)
    falling = lax.cummin(pairs)
    # The even lag of the first pair that is left out counts once, which suits antithetic chains.
    last = (index == stop) & ((evens > 0) | (pairs >= 0))
    return jnp.sum(jnp.where(index < stop, 2 * falling, jnp.where(last, evens, 0)), 0) - 1
