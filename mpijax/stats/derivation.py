"""Estimates the errors of functions of means, by the delta method."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._arrays.leaves import PyTree, as_arrays, is_inexact
from .._primitive.eager import public
from .._primitive.modes import strict_modes_off
from .._spmd.axes import checks_varying_axes, varying_like
from .._spmd.global_arrays import local_unless_global
from .._spmd.splits import Rows
from .._summaries.merging import merge
from .._summaries.spread import SpreadResult
from ..comm import CommLike
from ..reductions import mean
from . import _printing
from ._layout import as_chain_weights, as_chains, as_draws
from ._weights import Weights, without_weightless
from .chains import MIN_RELIABLE_ESS, ChainStats, chain_stats


class DerivedStats(NamedTuple):
    """The result of ``derived``. Each field has the shape of the function's value.

    The last three fields describe the linearised samples: the function's derivative at the means,
    applied to each draw's deviation from the means.

    Attributes:
        mean: The value of the function at the means.
        error_of_mean: The Monte Carlo standard error of that value.
        tau: The integrated autocorrelation time.
        ess: The effective sample size. If the weights are too uneven for a reliable error, it is
            lowered to below 100.
        r_hat: The split R-hat.
    """

    mean: Array
    error_of_mean: Array
    tau: Array
    ess: Array
    r_hat: Array

    @property
    @strict_modes_off()
    def reliable(self) -> Array:
        """Whether there are enough data to trust the error bar, which takes an ``ess`` of 100."""
        return self.ess >= MIN_RELIABLE_ESS

    def __repr__(self) -> str:
        def describe(mean: Any, error: Any, reliable: Any) -> str:
            return _printing.with_error(mean, error) + _printing.unless_reliable(reliable)

        if not _printing.printable(*self):
            return _printing.by_field(self)
        return _printing.each_entry(describe, self.mean, self.error_of_mean, self.reliable)


@public(sharding=Rows(("x", "log_weights"), like=(None, "x")))
def _weighted_means(x: PyTree, log_weights: Array, *, comm: CommLike) -> tuple[PyTree, PyTree]:
    """Returns the weighted means, and ``x`` with zeros for the draws that have no weight."""
    x, weights = without_weightless(x, log_weights), Weights.of(log_weights)
    spreads = merge("derived", comm, jax.tree.map(weights.summary_of, x))

    def mean_of(leaf: Array, spread: SpreadResult) -> Array:
        return jnp.where(spread.weight > 0, spread.mean, jnp.nan).astype(leaf.dtype)

    return jax.tree.map(mean_of, x, spreads), x


@local_unless_global
def derived(
    f: Callable[[PyTree], PyTree],
    x: PyTree,
    log_weights: Array | None = None,
    *,
    max_lag: int | None = None,
    comm: CommLike = None,
) -> PyTree:
    """Evaluates a function of the means of Markov chains, and estimates its error.

    The error comes from the delta method, and accounts for autocorrelation and for the correlations
    between the leaves of ``x``. The function must be nearly linear over the errors of the means. No
    bias is removed, and the error is too small where the derivative vanishes.

    Args:
        f: A function of one argument: the means, as a pytree like ``x`` without the first two axes.
            It must return floating-point arrays, must work under ``jax.jvp``, and must not
            communicate.
        x: This rank's draws: a pytree of arrays of shape (chains, draws, ...), all with the same
            numbers of chains and draws.
        log_weights: The log weights of the draws, as in ``chain_stats``. The means are then
            weighted.
        max_lag: The largest lag at which autocorrelations are computed, as in ``chain_stats``.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        A ``DerivedStats`` at each leaf of the result of ``f``. All ranks get the same result.

    Raises:
        TypeError: If ``f`` is not callable, or returns integers or booleans.
        ValueError: If the leaves of ``x`` and ``log_weights`` differ in their chains or draws.

    Communication:
        Collective: one allreduce for the means, and one for the errors, or two with weights.

    Examples:
        On two ranks with one chain each, as rank 0 sees it:

        >>> x = jnp.array([[0.0, 2.0] * 4]) + mpijax.rank()
        >>> float(mpijax.stats.derived(lambda mean: mean**2, x).mean)
        2.25
    """
    if not callable(f):
        raise TypeError(f"mpijax: f must be a function of the means, not {type(f).__name__}")
    with strict_modes_off():
        x, _ = as_draws(as_chains(x))
        log_weights = None if log_weights is None else as_chain_weights(log_weights, x)
    if log_weights is None:
        means = mean(x, (0, 1), comm=comm)
    else:
        means, x = _weighted_means(x, log_weights, comm=comm)

    def at(means: PyTree) -> PyTree:
        return as_arrays(f(means), "f's result")

    # Inside shard_map, the derivative must accept the draws, which vary between the shards.
    value, derivative = jax.linearize(at, varying_like(means, x))
    if checks_varying_axes():
        value = at(means)
    if not all(map(is_inexact, jax.tree.leaves(value))):
        raise TypeError("mpijax: f must give floating-point numbers, since it is differentiated")
    with strict_modes_off():
        linearised = jax.vmap(jax.vmap(derivative))(jax.tree.map(lambda a, b: a - b, x, means))

    @strict_modes_off()
    def result(y: Array, stats: ChainStats) -> DerivedStats:
        # The result has no count, so its ESS alone must show that the weights are too uneven.
        ess = stats.ess
        if log_weights is not None:
            ess = jnp.where(stats.reliable, ess, stats._discounted_ess())
        return DerivedStats(y, stats.error_of_mean, stats.tau, ess, stats.r_hat)

    stats = chain_stats(linearised, log_weights, max_lag=max_lag, comm=comm)
    return jax.tree.map(result, value, stats)
