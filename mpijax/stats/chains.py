"""Estimates the mean of Markov chains and its error, in one collective.

The estimators are those of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), as in ArviZ.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._arrays.leaves import PyTree, widened
from .._platform import checks
from .._primitive.eager import public
from .._summaries.merging import merge
from .._summaries.records import BoundedCount
from .._summaries.spread import Spread, SpreadResult
from ..comm import CommLike
from . import _mixing, _printing
from ._layout import CHAINS, as_chains
from ._mixing import MIN_DRAWS, Mixing, split_chains


class ChainStats(NamedTuple):
    """The result of ``chain_stats`` and of ``RunningChains.stats``.

    For draws of shape (chains, draws, ...), each field but ``count`` has the shape (...).

    Attributes:
        mean: The mean of all samples.
        variance: The mean of ``|x - mean|²``, that is, the variance with ddof 0.
        error_of_mean: The Monte Carlo standard error: the standard deviation with ddof 1, divided
            by ``sqrt(ess)``.
        tau: The integrated autocorrelation time, ``count / ess``. It is 1 for independent draws.
        ess: The effective sample size of the mean, as ArviZ's ``ess(method="mean")``.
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

    def __repr__(self) -> str:
        def describe(mean: Any, variance: Any, error: Any, tau: Any, _: Any, r_hat: Any) -> str:
            estimate = _printing.with_error(mean, error)
            return f"{estimate} [σ²={variance:.2g}, τ={tau:.1f}, R̂={r_hat:.3f}]"

        if not _printing.printable(*self):
            return _printing.by_field(self)
        return _printing.each_entry(describe, *self[:6])


def _finish(draws: int, spread: SpreadResult, count: Any, sums: Any) -> ChainStats:
    """Computes the statistics of one leaf from its merged summaries."""
    total = spread.weight
    mean, variance = (
        jnp.where(total > 0, value, jnp.nan) for value in (spread.mean, spread.variance)
    )
    if sums:
        mixing = Mixing.of(*sums)
        ess, r_hat = mixing.ess(draws // 2), mixing.r_hat(draws // 2)
    else:
        # The chains are too short to estimate autocorrelations, so each counts as one sample.
        ess, r_hat = (
            total / draws,
            jnp.where(spread.deviation == 0, jnp.ones_like(variance), jnp.nan),
        )
    ess, r_hat = (jnp.where(jnp.isnan(variance), jnp.nan, value) for value in (ess, r_hat))
    error = spread.root(total / (total - 1) / ess)
    return ChainStats(mean, variance, error, total / ess, ess, r_hat, count.as_integer())


@public("max_lag", sharding=CHAINS)
def chain_stats(x: PyTree, *, max_lag: int | None = None, comm: CommLike = None) -> PyTree:
    """Computes the mean of Markov chains, its standard error, and convergence diagnostics.

    The estimators are those of ArviZ 0.23, except that the imaginary part of complex samples counts
    too. Each chain is split in two, so a single chain is enough. With fewer than four draws, each
    chain counts as one independent sample, and ``r_hat`` is NaN unless the samples are constant.

    Args:
        x: This rank's draws: an array of shape (chains, draws, ...), or a pytree of such arrays.
            Ranks may have different numbers of chains, but the same number of draws.
        max_lag: The largest lag at which autocorrelations count, which also limits the size of the
            message. Keep it well above ``tau``. By default all lags count.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        A ``ChainStats``, or for a pytree a ``ChainStats`` at each leaf. All ranks get the same
        result.

    Raises:
        ValueError: If an array has fewer than two dimensions, or no draws.

    Communication:
        Collective: one allreduce. For each observable, it carries a few moments and two numbers for
        each lag.

    Examples:
        On two ranks with one chain each, as rank 0 sees it:

        >>> x = jnp.array([[0.0, 2.0] * 4]) + mpijax.rank()
        >>> result = mpijax.stats.chain_stats(x)
        >>> float(result.mean), float(result.variance), int(result.count)
        (1.5, 1.25, 16)
    """
    return chain_stats_for("chain_stats", "", x, max_lag, comm)


def chain_stats_for(
    name: str, remark: str, x: PyTree, max_lag: int | None, comm: CommLike
) -> PyTree:
    """Implements ``chain_stats`` on behalf of the public function called ``name``.

    ``remark`` describes that function's other arguments, which the ranks compare.
    """
    x = jax.tree.map(widened, as_chains(x))
    if max_lag is not None:
        max_lag = checks.within(max_lag, "max_lag", 0, 2**63)

    def summary(leaf: Array) -> Any:
        chains, draws = leaf.shape[:2]
        sums = _mixing.summary(split_chains(leaf), max_lag) if draws >= MIN_DRAWS else None
        return Spread(leaf, (0, 1)), BoundedCount.of(chains * draws), sums

    draws = "/".join(str(leaf.shape[1]) for leaf in jax.tree.leaves(x))
    merged = merge(name, comm, jax.tree.map(summary, x), f"{remark}draws={draws}")
    return jax.tree.map(lambda leaf, parts: _finish(leaf.shape[1], *parts), x, merged)
