"""The mean of Markov chains and its error, in one collective.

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
from ._layout import as_chains
from ._mixing import FEWEST_DRAWS, Mixing, halves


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


def _finish(draws: int, spread: SpreadResult, count: Any, sums: Any) -> ChainStats:
    total = spread.weight
    mean, variance = (
        jnp.where(total > 0, value, jnp.nan) for value in (spread.mean, spread.variance)
    )
    if sums:
        mixing = Mixing.of(*sums)
        ess, r_hat = mixing.ess(draws // 2), mixing.r_hat(draws // 2)
    else:  # too short to tell, so each chain counts as one sample
        ess, r_hat = (
            total / draws,
            jnp.where(spread.deviation == 0, jnp.ones_like(variance), jnp.nan),
        )
    ess, r_hat = (jnp.where(jnp.isnan(variance), jnp.nan, value) for value in (ess, r_hat))
    error = spread.root(total / (total - 1) / ess)
    return ChainStats(mean, variance, error, total / ess, ess, r_hat, count.as_integer())


@public("max_lag")
def chain_stats(x: PyTree, *, max_lag: int | None = None, comm: CommLike = None) -> PyTree:
    """Statistics of Markov chains of shape (chains, draws, ...), in one collective.

    Ranks may have different numbers of chains, but all chains have the same number of draws.
    ``max_lag`` cuts off the autocorrelations, and with them the size of the message; keep it well
    above ``tau``. Gives a ``ChainStats``, or for a pytree one at each leaf.
    """
    return chain_stats_for("chain_stats", "", x, max_lag, comm)


def chain_stats_for(
    name: str, remark: str, x: PyTree, max_lag: int | None, comm: CommLike
) -> PyTree:
    x = jax.tree.map(widened, as_chains(x))
    if max_lag is not None:
        max_lag = checks.within(max_lag, "max_lag", 0, 2**63)

    def summary(leaf: Array) -> Any:
        chains, draws = leaf.shape[:2]
        sums = _mixing.summary(halves(leaf), max_lag) if draws >= FEWEST_DRAWS else None
        return Spread(leaf, (0, 1)), BoundedCount.of(chains * draws), sums

    draws = "/".join(str(leaf.shape[1]) for leaf in jax.tree.leaves(x))
    merged = merge(name, comm, jax.tree.map(summary, x), f"{remark}draws={draws}")
    return jax.tree.map(lambda leaf, parts: _finish(leaf.shape[1], *parts), x, merged)
