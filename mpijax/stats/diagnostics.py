"""Convergence diagnostics for chains of shape (chains, draws, ...), as in ArviZ 0.23."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays.leaves import PyTree, widened
from .._primitive.eager import public
from .._summaries.merging import merge
from ..comm import Comm, CommLike, resolve
from ._layout import as_chains, check_method
from ._mixing import FEWEST_DRAWS, Mixing, halves, summary_of_scores
from .chains import chain_stats_for
from .quantiles import Census, between, normal_scores, select

# Takes real chains of one observable, and gives the split series of which the worst one counts,
# stacked so that they share their code and their calls.
Series = Callable[[Array, Callable[[Array], Census], Comm], Array]


def _neighbours(x: Array, count: Array, twentieths: Array, comm: Comm) -> tuple[Array, ...]:
    """The samples on both sides of a quantile, and its share of the way. Integers find them, since
    a float32 level would miss a sample that it should hit."""
    whole, rest = (count - 1) // 20, (count - 1) % 20 * twentieths
    lower = whole * twentieths + rest // 20
    low, high = select(x.ravel(), jnp.stack([lower, lower + 1]), comm)
    return low, high, (rest % 20).astype(x.dtype) / 20


def _folded(split: Array, census: Census, comm: Comm) -> tuple[Array, Array]:
    """Ordered as the distances from the median, and whether one of them is NaN."""
    low, high, share = _neighbours(split, census.samples, jnp.asarray(10), comm)
    has_nan = census.has_nan | jnp.isinf(low) | jnp.isinf(high)
    if split.dtype == jnp.float64:  # rounded as in ArviZ
        return abs(split - between(low, high, share)), has_nan
    # Split chains have two samples in the middle, whose tie a rounded median would break.
    return lax.max(split - high, low - split), has_nan


def _scores(plain: bool, folded: bool) -> Series:
    def scores(x: Array, count: Callable[[Array], Census], comm: Comm) -> Array:
        split = halves(x)
        census = count(split)
        series = [(split, census.has_nan)] if plain else []
        series += [_folded(split, census, comm)] if folded else []
        each = jax.vmap(lambda y, has_nan: normal_scores(y, census._replace(has_nan=has_nan), comm))
        return each(*map(jnp.stack, zip(*series, strict=True)))

    return scores


def _beyond(*twentieths: int) -> Series:
    def indicators(x: Array, count: Callable[[Array], Census], comm: Comm) -> Array:
        census, levels = count(x), jnp.asarray(twentieths)[:, None, None]
        low, high, share = _neighbours(x, census.samples, levels, comm)
        # ArviZ interpolates so. Beside an infinite draw that may give NaN, and no draw is below it.
        limit = jnp.where(jnp.isinf(low) | jnp.isinf(high), (1 - share) * low + share * high, low)
        rarer_side = (halves(x) <= limit) != (levels > 10)
        return jnp.where(~census.has_nan, rarer_side.astype(x.dtype), jnp.nan)

    return indicators


_R_HAT: dict[str, Series] = {
    "rank": _scores(plain=True, folded=True),
    "z_scale": _scores(plain=True, folded=False),
    "folded": _scores(plain=False, folded=True),
}
_ESS: dict[str, Series] = {
    "bulk": _R_HAT["z_scale"],
    "tail": _beyond(1, 19),
    "median": _beyond(10),
    "folded": _R_HAT["folded"],
}


def _worst(name: str, method: str, x: Array, comm: Comm) -> Array:
    """The largest R-hat or the smallest ESS, over the series and over real and imaginary parts."""
    x = lax.stop_gradient(widened(x))
    chains, draws, *shape = x.shape
    if draws < FEWEST_DRAWS:
        raise ValueError(f"mpijax: x has {draws} draws, but {name} needs at least {FEWEST_DRAWS}")
    series, max_lag = (_R_HAT[method], 0) if name == "rhat" else (_ESS[method], None)
    count = functools.partial(Census.of, name, comm=comm, remark=f"method={method}, draws={draws}")

    def of_series(split: Array) -> Array:
        mixing = Mixing.of_scores(merge(name, comm, summary_of_scores(split, max_lag)))
        return (mixing.r_hat if name == "rhat" else mixing.ess)(draws // 2)

    parts = jnp.stack([x.real, x.imag] if jnp.iscomplexobj(x) else [x])
    rows = jnp.moveaxis(parts, (1, 2), (-2, -1))
    rows = rows.reshape(math.prod(rows.shape[:-2]), chains, draws)
    values = jax.vmap(lambda row: jax.vmap(of_series)(series(row, count, comm)))(rows)
    values = values.reshape(len(parts), *shape, values.shape[-1])
    return values.max((0, -1)) if name == "rhat" else values.min((0, -1))


def _field(name: str, method: str, field: str, x: PyTree, comm: CommLike) -> PyTree:
    stats = chain_stats_for(name, f"method={method}, ", x, 0 if name == "rhat" else None, comm)
    return jax.tree.map(lambda _, each: getattr(each, field), x, stats)


@public("method")
def rhat(x: PyTree, method: str = "rank", *, comm: CommLike = None) -> PyTree:
    """The potential scale reduction of split chains, which is near 1 once they have mixed.

    ``"rank"`` is the larger of ``"z_scale"`` (rank-normalised) and ``"folded"`` (about the median).
    ``"split"`` uses the samples as they are, in one collective.
    """
    check_method(method, [*_R_HAT, "split"])
    if method == "split":
        return _field("rhat", method, "r_hat", x, comm)
    return jax.tree.map(lambda leaf: _worst("rhat", method, leaf, resolve(comm)), as_chains(x))


@public("method")
def ess(x: PyTree, method: str = "bulk", *, comm: CommLike = None) -> PyTree:
    """The effective sample size.

    ``"bulk"`` is that of the rank-normalised samples, and ``"tail"`` the smaller of those of the
    5 % and 95 % quantiles. There are also ``"median"``, ``"folded"`` and ``"mean"``.
    """
    check_method(method, [*_ESS, "mean"])
    if method == "mean":
        return _field("ess", method, "ess", x, comm)
    return jax.tree.map(lambda leaf: _worst("ess", method, leaf, resolve(comm)), as_chains(x))


@public()
def mcse(x: PyTree, *, comm: CommLike = None) -> PyTree:
    """The Monte Carlo standard error of the mean, in one collective."""
    return _field("mcse", "mean", "error_of_mean", x, comm)
