"""The mean of Markov chains and its error, in one collective.

The estimators are those of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), as in ArviZ.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays.leaves import PyTree, widened
from .._primitive.eager import public
from .._runtime import checks
from .._summaries.merging import merge
from .._summaries.records import BoundedCount, Spread, SpreadResult, Total
from ..comm import CommLike
from . import _printing
from ._layout import as_chains

FEWEST_DRAWS = 4  # for halves that have a variance


class ChainStats(NamedTuple):
    """The result of ``chain_stats``."""

    mean: Array
    variance: Array
    error_of_mean: Array
    tau: Array
    ess: Array
    r_hat: Array
    count: Array  # type: ignore[assignment]

    def __repr__(self) -> str:
        def describe(mean: Any, variance: Any, error: Any, tau: Any, _: Any, r_hat: Any) -> str:
            estimate = _printing.with_error(mean, error)
            return f"{estimate} [σ²={variance:.2g}, τ={tau:.1f}, R̂={r_hat:.3f}]"

        if not _printing.printable(*self):
            return _printing.by_field(self)
        return _printing.each_entry(describe, *self[:6])


def halves(x: Array) -> Array:
    """Each chain as two, without the middle draw if there is one."""
    draws = x.shape[1]
    parts = [
        lax.slice_in_dim(x, start, start + draws // 2, axis=1) for start in (0, draws - draws // 2)
    ]
    return lax.concatenate(parts, 0)


def _summed_autocovariance(centred: Array, lags: int) -> Array:
    draws = centred.shape[1]
    if lags == 1:
        return jnp.sum((centred * centred.conj()).real, (0, 1))[None] / draws
    needed = draws + lags - 1  # so that no lag wraps around
    length = min(factor << (-(-needed // factor) - 1).bit_length() for factor in (4, 5, 6))
    parts = [centred.real, centred.imag] if jnp.iscomplexobj(centred) else [centred]
    spectra = [jnp.fft.rfft(part, length, axis=1) for part in parts]
    power = sum(jnp.sum(spectrum.real**2 + spectrum.imag**2, 0) for spectrum in spectra)
    return jnp.fft.irfft(jnp.asarray(power), length, axis=0)[:lags] / draws


class Mixing(NamedTuple):
    """How well chains agree: the spread of their means, and the sum of their autocovariances."""

    means: Any
    autocovariance: Any

    @staticmethod
    def summary(chains: Array, max_lag: int | None) -> "Mixing":
        lags = chains.shape[1] if max_lag is None else min(chains.shape[1], max_lag + 1)
        means = Spread(chains, (1,)).local()[1]
        return Mixing(
            Spread(means, (0,)), Total(_summed_autocovariance(chains - means[:, None], lags))
        )

    def _variances(self, draws: int) -> tuple[Array, Array]:
        """Within the chains, and the estimate that adds the variance between them."""
        chains = self.means.weight
        pooled = self.autocovariance[0] / chains
        between = self.means.variance * chains / jnp.maximum(chains - 1, 1)
        return pooled * draws / (draws - 1), pooled + between

    def r_hat(self, draws: int) -> Array:
        within, total = self._variances(draws)
        constant = total == 0
        return jnp.sqrt(jnp.where(constant, 1, total) / jnp.where(constant, 1, within))

    def ess(self, draws: int) -> Array:
        within, total = self._variances(draws)
        constant, count = total == 0, self.means.weight * draws
        rho = 1 - (within - self.autocovariance / self.means.weight) / jnp.where(constant, 1, total)
        tau = jnp.maximum(_geyer_time(rho.at[0].set(1), draws), 1 / jnp.log10(count))
        return jnp.where(jnp.isnan(total), jnp.nan, count / jnp.where(constant, 1, tau))


def _geyer_time(rho: Array, draws: int) -> Array:
    """Sums pairs of autocorrelations while they stay positive, and keeps them from rising."""
    rho = jnp.pad(rho, [(0, 2 + len(rho) % 2)] + [(0, 0)] * (rho.ndim - 1))
    evens, pairs = rho[0::2], rho[0::2] + rho[1::2]
    index = lax.broadcasted_iota(int, pairs.shape, 0)
    stop = jnp.argmax((pairs <= 0) | (2 * index + 4 >= draws), 0)
    falling = lax.associative_scan(jnp.minimum, pairs)
    # The even lag of the first pair that is left out counts once, which suits antithetic chains.
    last = (index == stop) & ((evens > 0) | (pairs >= 0))
    return jnp.sum(jnp.where(index < stop, 2 * falling, jnp.where(last, evens, 0)), 0) - 1


def _finish(draws: int, spread: SpreadResult, count: Any, mixing: Mixing | None) -> ChainStats:
    total = spread.weight
    mean, variance = (
        jnp.where(total > 0, value, jnp.nan) for value in (spread.mean, spread.variance)
    )
    if mixing:
        ess, r_hat = mixing.ess(draws // 2), mixing.r_hat(draws // 2)
    else:  # too short to tell, so each chain counts as one sample
        ess, r_hat = total / draws, jnp.where(variance == 0, jnp.ones_like(variance), jnp.nan)
    ess, r_hat = (jnp.where(jnp.isnan(variance), jnp.nan, value) for value in (ess, r_hat))
    error = jnp.sqrt(variance * total / (total - 1) / ess)
    return ChainStats(mean, variance, error, total / ess, ess, r_hat, count.as_integer())


@public("max_lag")
def chain_stats(x: PyTree, *, max_lag: int | None = None, comm: CommLike = None) -> PyTree:
    """Statistics of Markov chains of shape (chains, draws, ...), in one collective.

    Ranks may have different numbers of chains, but all chains have the same number of draws.
    ``max_lag`` cuts off the autocorrelations, and with them the size of the message; keep it well
    above ``tau``. Gives a ``ChainStats``, or for a pytree one at each leaf.
    """
    x = jax.tree.map(widened, as_chains(x))
    if max_lag is not None:
        max_lag = checks.within(max_lag, "max_lag", 0, 2**63)

    def summary(leaf: Array) -> Any:
        chains, draws = leaf.shape[:2]
        mixing = Mixing.summary(halves(leaf), max_lag) if draws >= FEWEST_DRAWS else None
        return Spread(leaf, (0, 1)), BoundedCount.of(chains * draws), mixing

    draws = "/".join(str(leaf.shape[1]) for leaf in jax.tree.leaves(x))
    merged = merge("chain_stats", comm, jax.tree.map(summary, x), remark=f"draws={draws}")
    return jax.tree.map(lambda leaf, parts: _finish(leaf.shape[1], *parts), x, merged)
