"""Estimates the mean of Markov chains and its error, with or without weights.

For long chains, the estimators are those of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021),
as in ArviZ. _correlation_time.py has the estimators for short chains.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._arrays.leaves import PyTree, widened
from .._platform import checks
from .._primitive.eager import public
from .._primitive.modes import strict_modes_off
from .._summaries.merging import merge
from .._summaries.records import BoundedCount, ScaledSum
from .._summaries.spread import Spread, SpreadResult
from ..comm import CommLike
from . import _mixing, _printing
from ._correlation_time import (
    Variance,
    block_length,
    correlation_time,
    summary_of_blocks,
    summary_of_weights,
)
from ._layout import CHAINS, as_chain_weights, as_chains
from ._mixing import MIN_DRAWS, Mixing, split_chains
from ._weights import Weights, kish_ess, linearised, without_weightless

# With fewer effective samples, the error bar is itself too uncertain for its stated coverage.
MIN_RELIABLE_ESS = 100


def discounted_ess(ess: Array, evenness: Array) -> Array:
    """Lowers the ESS by up to ten times for uneven weights, to compare with ``MIN_RELIABLE_ESS``.

    ``evenness`` is Kish's effective size over the number of samples. A small sample tends to miss
    the rare large weights that dominate the variance.
    """
    return ess * jnp.clip(evenness, 0.1, 1)


class ChainStats(NamedTuple):
    """The result of ``chain_stats`` and of ``RunningChains.stats``.

    For draws of shape (chains, draws, ...), each field but ``count`` has the shape (...). With
    weights w, ``tau`` and ``r_hat`` describe the chains of ``w * (x - mean)``.

    Attributes:
        mean: The mean of all samples.
        variance: The mean of ``|x - mean|²``, that is, the variance with ddof 0.
        error_of_mean: The Monte Carlo standard error. Without weights, it is the standard deviation
            with ddof 1, divided by ``sqrt(ess)``.
        tau: The integrated autocorrelation time. It is 1 for independent draws.
        ess: The number of independent samples that would give the same error. Without weights, it
            is ``count / tau``. With weights, it is at most Kish's effective size over ``tau``.
        r_hat: The split R-hat, as ArviZ's ``rhat(method="split")``. It is near 1 once the chains
            have mixed.
        count: The number of samples on all ranks, an integer scalar.
    """

    mean: Array
    variance: Array
    error_of_mean: Array
    tau: Array
    ess: Array
    r_hat: Array
    count: Array  # type: ignore[assignment]

    @property
    @strict_modes_off()
    def reliable(self) -> Array:
        """Whether there are enough data to trust the error bar.

        That takes an ``ess`` of 100, or up to 1,000 if the weights are uneven.
        """
        return self._discounted_ess() >= MIN_RELIABLE_ESS

    def _discounted_ess(self) -> Array:
        count = jnp.expand_dims(self.count, range(jnp.ndim(self.count), jnp.ndim(self.ess)))
        # Without weights the evenness is 1. The factor keeps rounding from lowering that value.
        return discounted_ess(self.ess, 1.001 * self.ess * self.tau / count)

    def __repr__(self) -> str:
        def describe(mean: Any, variance: Any, error: Any, tau: Any, r_hat: Any, ok: Any) -> str:
            estimate = _printing.with_error(mean, error)
            details = f"[σ²={variance:.2g}, τ={tau:.1f}, R̂={r_hat:.3f}]"
            return f"{estimate} {details}{_printing.unless_reliable(ok)}"

        if not _printing.printable(*self):
            return _printing.by_field(self)
        return _printing.each_entry(describe, *self[:4], self.r_hat, self.reliable)

    def _weighted(self, mean: Array, variance: Array, std: Array, kish: Array) -> "ChainStats":
        """Turns the statistics of linearised samples into those of the weighted samples.

        ``std`` is the weighted standard deviation with ddof 1, and ``kish`` is Kish's effective
        sample size. If one weight dominates, the error is far too small, and only ``kish`` shows
        that the data are few.
        """
        is_exact = self.error_of_mean == 0
        ess = jnp.where(is_exact, jnp.inf, (std / jnp.where(is_exact, 1, self.error_of_mean)) ** 2)
        return self._replace(
            mean=jnp.where(kish > 0, mean, jnp.nan).astype(self.mean.dtype),
            variance=jnp.where(kish > 0, variance, jnp.nan).astype(self.variance.dtype),
            ess=jnp.minimum(ess, kish / self.tau).astype(self.ess.dtype),
        )


def _summaries_of_whole_chains(x: Array, needs_blocks: bool) -> tuple[Spread, ScaledSum | None]:
    """Returns the summary of the chains' means, and if needed the summary of their blocks."""
    chains, draws, *shape = x.shape
    means, centred = _mixing.centre(x)
    if not needs_blocks:
        return Spread(means, (0,)), None
    centred, exponent = _mixing.scaled_to_one(centred)
    length = block_length(draws)
    blocks = centred[:, : draws - draws % length].reshape(chains, draws // length, length, *shape)
    return Spread(means, (0,)), summary_of_blocks(blocks.sum(2), draws, exponent)


def _finish(
    draws: int, weight_sums: Array | None, spread: SpreadResult, count: Any, whole: Any, sums: Any
) -> ChainStats:
    """Computes the statistics of one leaf from its merged summaries."""
    total, halves = spread.weight, sums and Mixing.of(*sums)
    mean, variance = (
        jnp.where(total > 0, value, jnp.nan) for value in (spread.mean, spread.variance)
    )
    tau = correlation_time(draws, Variance.of(spread), whole[0], halves, whole[1], weight_sums)
    if halves:
        r_hat = halves.r_hat(draws // 2)
    else:
        r_hat = jnp.where(spread.deviation == 0, jnp.ones_like(variance), jnp.nan)
    tau, r_hat = (jnp.where(jnp.isnan(variance), jnp.nan, value) for value in (tau, r_hat))
    error = Variance.of(spread).root(tau / (total - 1))
    return ChainStats(mean, variance, error, tau, total / tau, r_hat, count.as_integer())


def unweighted_stats(
    name: str,
    remark: str,
    x: PyTree,
    max_lag: int | None,
    comm: CommLike,
    weights: Array | None = None,
) -> PyTree:
    """Implements ``chain_stats`` without weights, on behalf of the public function called ``name``.

    ``remark`` describes that function's other arguments, which the ranks compare. If ``x`` holds
    linearised draws, ``weights`` are the relative weights behind those draws.
    """
    x = jax.tree.map(widened, as_chains(x))

    def summary(leaf: Array) -> Any:
        chains, draws = leaf.shape[:2]
        sums = _mixing.summary(split_chains(leaf), max_lag) if draws >= MIN_DRAWS else None
        is_cut_off = name != "rhat" and max_lag is not None and max_lag + 1 < draws // 2
        whole = _summaries_of_whole_chains(leaf, is_cut_off)
        return Spread(leaf, (0, 1)), BoundedCount.of(chains * draws), whole, sums

    draws = "/".join(str(leaf.shape[1]) for leaf in jax.tree.leaves(x))
    local = jax.tree.map(summary, x), None if weights is None else summary_of_weights(weights)
    merged, weight_sums = merge(name, comm, local, f"{remark}draws={draws}")
    return jax.tree.map(lambda leaf, parts: _finish(leaf.shape[1], weight_sums, *parts), x, merged)


def _stats(name: str, x: PyTree, log_weights: Any, max_lag: int | None, comm: CommLike) -> PyTree:
    if log_weights is None:
        return unweighted_stats(name, "", x, max_lag, comm)
    x = jax.tree.map(widened, as_chains(x))
    log_w = as_chain_weights(log_weights, x)
    x, weights = without_weightless(x, log_w), Weights.of(log_w)
    total, spreads = merge(name, comm, (weights.summary(), jax.tree.map(weights.summary_of, x)))
    relative = weights.relative(total)
    series = jax.tree.map(lambda leaf, s: linearised(leaf, s.mean, relative), x, spreads)

    def finish(_: Array, spread: SpreadResult, linear: ChainStats) -> ChainStats:
        std = Variance.of(spread).root(total.weight / (total.weight - 1))
        return linear._weighted(spread.mean, spread.variance, std, kish_ess(total))

    stats = unweighted_stats(name, "", series, max_lag, comm, relative)
    return jax.tree.map(finish, x, spreads, stats)


@public("max_lag", sharding=CHAINS)
def chain_stats(
    x: PyTree,
    log_weights: Array | None = None,
    *,
    max_lag: int | None = None,
    comm: CommLike = None,
) -> PyTree:
    """Computes the mean of Markov chains, its standard error, and convergence diagnostics.

    The chains must be independent of each other. For long chains, the estimators are those of ArviZ
    0.23, except that the imaginary part of complex samples counts too. For short chains, the error
    comes from the scatter of the chains' means. Check ``reliable`` before you quote the error.

    Args:
        x: This rank's draws: an array of shape (chains, draws, ...), or a pytree of such arrays.
            Ranks may have different numbers of chains, but the same number of draws.
        log_weights: The real logarithms of importance weights, of shape (chains, draws), up to a
            constant that all ranks share. A draw with the log weight ``-inf`` is ignored, even if
            it is not finite. By default all weights are equal.
        max_lag: The largest lag at which autocorrelations are computed, which limits the size of
            the message. If they have not decayed by then, the error comes from the means of blocks
            of draws. By default all lags count.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        A ``ChainStats``, or for a pytree a ``ChainStats`` at each leaf. All ranks get the same
        result. It is NaN if a log weight is NaN or ``+inf``, or if all weights are zero.

    Raises:
        TypeError: If ``log_weights`` is complex.
        ValueError: If an array has fewer than two dimensions or no draws, or if ``log_weights``
            lacks an entry for each draw.

    Communication:
        Collective: one allreduce, or two with weights. For each observable, they carry a few
        moments and two numbers for each lag.

    Examples:
        On two ranks with one chain each, as rank 0 sees it:

        >>> x = jnp.array([[0.0, 2.0] * 4]) + mpijax.rank()
        >>> result = mpijax.stats.chain_stats(x)
        >>> float(result.mean), float(result.variance), int(result.count)
        (1.5, 1.25, 16)
    """
    if max_lag is not None:
        max_lag = checks.within(max_lag, "max_lag", 0, 2**63)
    return _stats("chain_stats", x, log_weights, max_lag, comm)


@public(sharding=CHAINS)
def mcse(x: PyTree, log_weights: Array | None = None, *, comm: CommLike = None) -> PyTree:
    """Computes the Monte Carlo standard error of the mean of Markov chains.

    This is the ``error_of_mean`` of ``chain_stats``, which also says whether the error is reliable.
    For long chains without weights, it is ``mcse(method="mean")`` of ArviZ 0.23.

    Args:
        x: This rank's draws: an array of shape (chains, draws, ...), or a pytree of such arrays.
            Ranks may have different numbers of chains, but the same number of draws.
        log_weights: The log weights of the draws, as in ``chain_stats``.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        An array of shape (...) for each leaf of ``x``. All ranks get the same result.

    Communication:
        Collective, as for ``chain_stats``.
    """
    stats = _stats("mcse", x, log_weights, None, comm)
    return jax.tree.map(lambda _, each: each.error_of_mean, x, stats)
