"""Convergence diagnostics for chains of shape (chains, draws, ...), as in ArviZ."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from .._arrays.leaves import PyTree, widened
from .._primitive.eager import public
from .._summaries.merging import merge
from ..comm import Comm, CommLike, resolve
from ._layout import as_chains, check_method
from .chains import FEWEST_DRAWS, Mixing, chain_stats, halves
from .quantiles import normal_scores, quantile_of

# Takes real chains of one observable, and gives the series of which the worst one counts.
Series = Callable[[Array, Comm], list[Array]]


def _bulk(x: Array, comm: Comm) -> list[Array]:
    return [normal_scores(halves(x), comm)]


def _folded(x: Array, comm: Comm) -> list[Array]:
    split = halves(x)
    return [normal_scores(abs(split - quantile_of(split.ravel(), jnp.asarray(0.5), comm)), comm)]


def _below(*levels: float) -> Series:
    def indicators(x: Array, comm: Comm) -> list[Array]:
        limits = quantile_of(x.ravel(), jnp.asarray(levels), comm)
        return [halves(jnp.where(jnp.isnan(q), q, x <= q)) for q in limits]

    return indicators


_R_HAT: dict[str, Series] = {
    "rank": lambda x, comm: _bulk(x, comm) + _folded(x, comm),
    "z_scale": _bulk,
    "folded": _folded,
}
_ESS: dict[str, Series] = {
    "bulk": _bulk,
    "tail": _below(0.05, 0.95),
    "median": _below(0.5),
    "folded": _folded,
}


def _worst(name: str, series: Series, x: Array, comm: Comm) -> Array:
    """The largest R-hat or the smallest ESS, over the series and over real and imaginary parts."""
    x = jax.lax.stop_gradient(widened(x))
    chains, draws, *shape = x.shape
    if draws < FEWEST_DRAWS:
        raise ValueError(f"mpijax: x has {draws} draws, but {name} needs at least {FEWEST_DRAWS}")

    def of_observable(x: Array) -> Array:
        local = [Mixing.summary(each, 0 if name == "rhat" else None) for each in series(x, comm)]
        merged = merge(name, comm, local, remark=f"draws={draws}")
        return jnp.stack([(m.r_hat if name == "rhat" else m.ess)(draws // 2) for m in merged])

    parts = jnp.stack([x.real, x.imag] if jnp.iscomplexobj(x) else [x], axis=-1)
    columns = parts.reshape(chains, draws, math.prod(parts.shape[2:]))
    values = jax.vmap(of_observable, 2)(columns).reshape(*shape, -1)
    return values.max(-1) if name == "rhat" else values.min(-1)


def _field(name: str, x: PyTree, comm: CommLike, max_lag: int | None = None) -> PyTree:
    stats = chain_stats(x, max_lag=max_lag, comm=comm)
    return jax.tree.map(lambda _, each: getattr(each, name), x, stats)


@public("method")
def rhat(x: PyTree, method: str = "rank", *, comm: CommLike = None) -> PyTree:
    """The potential scale reduction of split chains, which is near 1 once they have mixed.

    ``"rank"`` is the larger of ``"z_scale"`` (rank-normalised) and ``"folded"`` (about the median).
    ``"split"`` uses the samples as they are, in one collective.
    """
    check_method(method, [*_R_HAT, "split"])
    if method == "split":
        return _field("r_hat", x, comm, max_lag=0)
    return jax.tree.map(
        lambda leaf: _worst("rhat", _R_HAT[method], leaf, resolve(comm)), as_chains(x)
    )


@public("method")
def ess(x: PyTree, method: str = "bulk", *, comm: CommLike = None) -> PyTree:
    """The effective sample size.

    ``"bulk"`` is that of the rank-normalised samples, and ``"tail"`` the smaller of those of the
    5 % and 95 % quantiles. There are also ``"median"``, ``"folded"`` and ``"mean"``.
    """
    check_method(method, [*_ESS, "mean"])
    if method == "mean":
        return _field("ess", x, comm)
    return jax.tree.map(lambda leaf: _worst("ess", _ESS[method], leaf, resolve(comm)), as_chains(x))


@public()
def mcse(x: PyTree, *, comm: CommLike = None) -> PyTree:
    """The Monte Carlo standard error of the mean, in one collective."""
    return _field("error_of_mean", x, comm)
