"""Computes the errors of MBAR's estimates, for independent samples and for Markov chains.

If the sampled states' free energies were known, the error of an estimate would be, to first order,
that of a sum of terms h[n] which add up to zero. For an expectation, h is the weight times the
value's deviation from the mean. For a free energy, it is the difference of two states' weights.
The free energies are estimated too, so the influence function is ``h + P @ x``, where x solves
``hessian @ x = Pᵀh``. P and the Hessian are those of _mbar_solver.py.

For independent samples the variance is ``hᵀh + hᵀP x`` (Shirts and Chodera, 2008). For chains, the
influence function is centred within each state and summed over all chains at each time. The
variance of that one series' sum includes the correlations in time and between the chains.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._spmd.axes import ONE_RANK
from ..comm import CommLike
from ._mbar_solver import matmul, ridge, solve_hessian, sum_over_ranks
from .chains import chain_stats

# Consecutive draws are summed into at most this many bins. That keeps the variance of the series'
# sum, and bounds the memory and the message.
_MAX_BINS = 1024
# An error is reliable if the weights, and the series in time, have these effective sample sizes.
MIN_WEIGHT_ESS = 100
MIN_SERIES_ESS = 50
# The spectrum counts as flat up to one frequency for this many effective samples. For exponential
# autocorrelations, its mean over that range is 5 % below its value at zero.
_ESS_PER_FREQUENCY = 8


def time_bins(chains: int, draws: int) -> tuple[Array, int]:
    """Returns the bin of each sample of the flattened chains, and the number of bins."""
    width = -(-draws // _MAX_BINS)
    return lax.broadcasted_iota(jnp.int32, (chains, draws), 1).ravel() // width, -(-draws // width)


def grouped(terms: Array, state: Array, time: Array, states: int, bins: int) -> tuple[Array, Array]:
    """Returns the sums of the rows of ``terms`` within each time bin and within each state."""
    by_time, by_state = (jnp.zeros((n, terms.shape[1]), terms.dtype) for n in (bins, states))
    return by_time.at[time].add(terms), by_state.at[state].add(terms)


def centred(by_time: Array, by_state: Array, visits: Array) -> tuple[Array, Array]:
    """Returns the time bins' sums of the terms less their states' means, and those means.

    ``visits`` has the number of samples for each bin and state.
    """
    means = by_state / jnp.maximum(visits.sum(0), 1)[:, None]
    return by_time - matmul(visits, means), means


def series_ess(series: Array) -> Array:
    """Returns the effective sample size of each column, or zero if there are too few rows."""
    if len(series) < MIN_SERIES_ESS:
        return jnp.zeros(series.shape[1], series.dtype)
    ess = chain_stats(lax.stop_gradient(series)[None], comm=ONE_RANK).ess
    return jnp.minimum(jnp.nan_to_num(ess), len(series))


def low_frequencies(series: Array, ess: Array) -> Array:
    """Returns a matrix A such that AᵀA estimates the covariance of the sums of the columns.

    That covariance is the spectrum at frequency zero, and the estimate is the mean periodogram at
    the lowest frequencies. It is positive semidefinite, and centring does not bias it. The sum over
    m frequencies is divided by m - 3/2. That widens a two-sigma interval as Student's distribution
    with 2m degrees of freedom requires.
    """
    spectrum = jnp.fft.rfft(series, axis=0)[1 : 2 + len(series) // _ESS_PER_FREQUENCY]
    used = jnp.maximum(ess // _ESS_PER_FREQUENCY, 1)
    is_low = jnp.arange(len(spectrum))[:, None] < used
    spectrum = jnp.where(is_low, spectrum, 0) * lax.rsqrt(jnp.maximum(used - 1.5, 1))
    return jnp.concatenate([spectrum.real, spectrum.imag])


def chains_agree(totals: Array, series: Array, ess: Array, counts: Array, comm: CommLike) -> Array:
    """Returns whether the chains differ no more than the fluctuations of ``series`` explain.

    ``totals`` has the sums of the centred terms along each of this rank's chains, and ``series``
    their sums over all chains. A chain that is stuck in a part of its state adds only a constant to
    the series, so it shows only in the totals. The limit is four standard deviations of the ratio
    of the two estimates of the variance.
    """
    totals, series = lax.stop_gradient((totals, series))
    local = (totals**2).sum(0), jnp.asarray(len(totals), totals.dtype)
    between, chains = sum_over_ranks(local, comm)
    within = (low_frequencies(series, ess) ** 2).sum(0)
    others = jnp.maximum(chains / (counts > 0).sum() - 1, 1)
    limit = 1 + 4 * jnp.sqrt(2 / others + _ESS_PER_FREQUENCY / jnp.maximum(ess, 1))
    # The terms' absolute values add up to at most 1, which sets the scale of the rounding errors.
    return between <= limit * within + (100 * jnp.finfo(totals.dtype).eps) ** 2


def discounted(ess: Array, independent: Array, variance: Array) -> Array:
    """Lowers the weights' effective sample size as much as correlations raise the variance."""
    is_raised = (variance > independent) & (independent > 0)
    return ess * jnp.where(is_raised, independent / jnp.where(is_raised, variance, 1), 1)


class Noise(NamedTuple):
    """What the errors of all estimates share: the noise of the sampled states' free energies.

    Attributes:
        products: The matrix PᵀP.
        visits: The number of samples in each time bin and state, or None without chains.
        series: The centred sums of P in the time bins, or None without chains.
        ess: The least effective sample size of the free energies' series, or None without chains.
    """

    products: Array
    visits: Array | None = None
    series: Array | None = None
    ess: Array | None = None

    def response(self, counts: Array, b: Array) -> tuple[Array, Array]:
        """Returns x for each column of ``b = Pᵀh``, and whether the true x may be far larger.

        That is so if the estimate depends on an overlap that is lost in rounding. The ridge on the
        Hessian then limits x.
        """
        x = solve_hessian(self.products, counts, b)
        by_ridge = ridge(x.dtype) * matmul(counts, x**2)
        floor = jnp.finfo(x.dtype).eps / counts.sum()
        return x, by_ridge > abs((b * x).sum(0)) / 2 + 1000 * floor


def root(variance: Array) -> Array:
    """Returns the square root. At zero, which rounding may undershoot, its derivative is zero."""
    return jnp.where(variance <= 0, 0, jnp.sqrt(jnp.where(variance <= 0, 1, variance)))
