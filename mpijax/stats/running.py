"""The statistics of Markov chains whose draws are too many to keep."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays.leaves import PyTree
from .._arrays.scaling import exponent_of, lowest_exponent, scaled
from .._platform import checks
from .._primitive.eager import public
from .._primitive.modes import strict_modes_off
from .._summaries.merging import merge
from .._summaries.records import BoundedCount, Count, ScaledSum
from .._summaries.spread import Spread
from ..comm import CommLike
from ._layout import as_draws
from ._mixing import FEWEST_DRAWS, Mixing, summed_autocovariance
from .chains import ChainStats

_BLOCKS = 64  # for each chain; they double in length whenever they are full


def _block_length(draws: Array) -> Array:
    return jnp.int32(1) << (32 - lax.clz(jnp.maximum(draws - 1, 0) // _BLOCKS))


def _along_draws(x: Array, like: Array) -> Array:
    return lax.expand_dims(x, [0, *range(2, like.ndim)])


def _inner(a: Array, b: Array) -> Array:
    return (a.conj() * b).real


class _Track(NamedTuple):
    """One leaf. The sums are of the draws less ``centre``, over ``2**exponent``."""

    centre: Array  # (chains, 1, ...): near each chain's mean, so that the sums do not cancel
    exponent: Array
    first: Array  # (chains, lags - 1, ...): the draws that lack a partner at some lag
    last: Array
    blocks: Array  # (chains, _BLOCKS, ...): sums of consecutive draws, to split a chain by
    products: Array  # (lags, ...): of the draws at each lag, summed over the chains too
    unbounded: Array  # like ``centre``: the sum of the draws that are not finite

    @staticmethod
    def empty(x: Array, max_lag: int) -> "_Track":
        def zeros(length: int) -> Array:
            return jnp.zeros((len(x), length, *x.shape[2:]), x.dtype)

        exponent = jnp.full(x.shape[2:], lowest_exponent(x.dtype), jnp.int32)
        products = jnp.zeros((max_lag + 1, *x.shape[2:]), x.real.dtype)
        return _Track(
            zeros(1), exponent, zeros(max_lag), zeros(max_lag), zeros(_BLOCKS), products, zeros(1)
        )

    def _edge(self, x: Array, draws: Array) -> Array:
        """Draws that are counted from one end of the chains, as they are summed."""
        exists = _along_draws(jnp.arange(x.shape[1]) < draws, x)
        return jnp.where(exists, scaled(x - self.centre, -self.exponent), 0)

    def _sum(self) -> Array:
        return self.blocks.sum(1, keepdims=True)

    def _moved(self, draws: Array, step: Array) -> "_Track":
        """With the sums about a centre that is further on by ``step``, in their own unit."""
        lengths = _block_length(draws)
        lengths = jnp.clip(draws - lengths * jnp.arange(_BLOCKS, dtype=jnp.int32), 0, lengths)
        edges = self._edge(self.first, draws) + self._edge(jnp.flip(self.last, 1), draws)
        unpaired = jnp.pad(jnp.cumsum(edges, 1), [(0, 0), (1, 0)] + [(0, 0)] * (edges.ndim - 2))
        pairs = jnp.maximum(draws - jnp.arange(len(self.products), dtype=jnp.int32), 0)
        change = _inner(step, _along_draws(pairs, step) * step - (2 * self._sum() - unpaired))
        blocks = self.blocks - _along_draws(lengths, step) * step
        return self._replace(blocks=blocks, products=self.products + change.sum(0))

    def _recentred(self, draws: Array, x: Array) -> "_Track":
        """About the mean that it will have with ``x``, and in a unit that suits ``x`` too."""
        old = jnp.where(draws == 0, lax.slice_in_dim(x, 0, 1, axis=1), self.centre)
        total = draws + x.shape[1]
        centre = old + scaled(self._sum() / total, self.exponent)
        centre += ((x - old) / total).sum(1, keepdims=True)
        sizes = jnp.maximum(abs(x - centre), abs(centre - old))
        exponent = jnp.maximum(self.exponent, exponent_of(jnp.max(sizes, (0, 1), initial=0)))
        gap = self.exponent - exponent
        blocks, products = scaled(self.blocks, gap), scaled(self.products, 2 * gap)
        rescaled = self._replace(centre=old, exponent=exponent, blocks=blocks, products=products)
        return rescaled._moved(draws, scaled(centre - old, -exponent))._replace(centre=centre)

    @jax.jit
    def extended(self, draws: Array, x: Array) -> "_Track":
        track, more, kept = self._recentred(draws, x), x.shape[1], self.first.shape[1]
        before = jnp.flip(track._edge(jnp.flip(track.last, 1), draws), 1)
        new, lags = scaled(x - track.centre, -track.exponent), kept + 1
        products = summed_autocovariance(lax.concatenate([before, new], 1), lags) * (kept + more)
        if kept:
            products -= summed_autocovariance(before, lags) * kept

        length = _block_length(draws + more)
        merged = jnp.arange(_BLOCKS, dtype=jnp.int32) // (length // _block_length(draws))
        blocks = jnp.zeros_like(track.blocks).at[:, merged].add(track.blocks)
        blocks = blocks.at[:, (draws + jnp.arange(more, dtype=jnp.int32)) // length].add(new)

        places = jnp.arange(kept, dtype=jnp.int32) - draws
        first = jnp.where(_along_draws(places < 0, x), self.first, x[:, places.clip(0, more - 1)])
        last = lax.slice_in_dim(lax.concatenate([self.last, x], 1), more, None, axis=1)
        return track._replace(
            first=first,
            last=last,
            blocks=blocks,
            products=track.products + products,
            unbounded=self.unbounded + jnp.where(jnp.isfinite(x), 0, x).sum(1, keepdims=True),
        )

    def summary(self, draws: Array) -> Any:
        """For ``Mixing.of``: of the whole chains, and of their halves."""
        step = self._sum() / draws
        centred, mean = self._moved(draws, step), self.centre + scaled(step, self.exponent)
        mean = jnp.where(self.unbounded == 0, mean, self.unbounded)
        products, exponent = centred.products / draws, 2 * self.exponent
        whole = Spread(lax.squeeze(mean, [1]), (0,)), ScaledSum(products[:1], exponent)

        length = _block_length(draws)
        cut = (draws // 2 + length // 2) // length
        early = _along_draws(jnp.arange(_BLOCKS) < cut, step)
        excess = jnp.where(early, centred.blocks, 0).sum(1)
        offsets = excess / (cut * length), -excess / (draws - cut * length)
        means = lax.concatenate([mean[:, 0] + scaled(o, self.exponent) for o in offsets], 0)
        # A step from one half's mean to the other's adds this much to the products at each lag.
        share = 1 - 3 * jnp.arange(len(products), dtype=products.dtype) / draws
        within = products + _along_draws(share, step)[0] * _inner(*offsets).sum(0)
        within = within.at[0].max(0)
        return whole, (Spread(means, (0,)), ScaledSum(2 * within, exponent))


def _finish(draws: Array, count: Array, whole: Any, halves: Any) -> ChainStats:
    pooled, mixing = Mixing.of(*whole), Mixing.of(*halves)
    exponent = (whole[1].exponent[0] >> 1) + pooled.gap
    variance, total = pooled.pooled_variance(), pooled.chains * draws
    half = jnp.maximum(draws // 2, 2).astype(variance.dtype)
    is_short, is_nan = draws < FEWEST_DRAWS, jnp.isnan(variance)
    ess = jnp.where(is_nan, jnp.nan, jnp.where(is_short, pooled.chains, mixing.ess(half)))
    r_hat = jnp.where(is_short, jnp.where(variance == 0, 1, jnp.nan), mixing.r_hat(half))
    error = scaled(jnp.sqrt(variance * total / (total - 1) / ess), exponent)
    variance = scaled(scaled(variance, exponent), exponent)
    mean = jnp.where(total > 0, whole[0].mean, jnp.nan)
    return ChainStats(mean, variance, error, total / ess, ess, r_hat, count)


def _is_track(node: Any) -> bool:
    return isinstance(node, _Track)


def _each(function: Any, *trees: PyTree) -> PyTree:
    return jax.tree.map(function, *trees, is_leaf=_is_track)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RunningChains:
    """Follows Markov chains in memory that does not grow. Its methods return new objects.

    It is a pytree, so it can be the carry of a ``scan``. Nothing is sent until ``stats``.
    """

    _draws: Array
    _count: Count
    _tracks: PyTree

    @staticmethod
    @strict_modes_off()
    def of(x: PyTree, *, max_lag: int) -> "RunningChains":
        """Of a pytree of shape (chains, draws, ...). With no draws it is an empty start.

        It keeps autocorrelations up to ``max_lag``, which should be well above ``tau``.
        """
        empty = functools.partial(_Track.empty, max_lag=checks.within(max_lag, "max_lag", 0, 2**30))
        tracks = jax.tree.map(empty, as_draws(x)[0])
        return RunningChains(jnp.int32(0), Count.of((0,), (0,), None), tracks).update(x)

    @strict_modes_off()
    def update(self, x: PyTree) -> "RunningChains":
        """With the next draws of the same chains."""
        x, (chains, draws) = as_draws(x)
        expected = _each(lambda track: f"{track.centre.dtype}{track.centre.shape}", self._tracks)
        given = jax.tree.map(lambda a: f"{a.dtype}{(len(a), 1, *a.shape[2:])}", x)
        if given != expected:
            raise ValueError(
                f"mpijax: x must continue the same chains, of which one draw is {expected}, "
                f"not {given}"
            )
        if draws == 0:
            return self
        tracks = _each(lambda track, leaf: track.extended(self._draws, leaf), self._tracks, x)
        count = self._count.plus(Count.of((chains * draws,), (0,), None))
        return RunningChains(self._draws + draws, count, tracks)

    @public()
    def stats(self, *, comm: CommLike = None) -> PyTree:
        """What ``chain_stats`` gives for all ranks' draws so far, in one collective.

        ``mean``, ``variance`` and ``count`` are the same. The others differ a little, since the
        middle of a chain is no longer at hand.
        """
        draws = self._draws
        summaries = _each(lambda track: track.summary(draws), self._tracks)
        count = BoundedCount(self._count.words, BoundedCount.of(0).limit)
        lags = {len(t.products) - 1 for t in jax.tree.leaves(self._tracks, is_leaf=_is_track)}
        count, merged = merge(
            "RunningChains.stats",
            comm,
            (count, summaries),
            f"max_lag={min(lags)}",
            agreed=("the number of draws", draws),
        )
        return _each(lambda _, m: _finish(draws, count.as_integer(), *m), self._tracks, merged)

    def __repr__(self) -> str:
        return f"RunningChains(draws={self._draws})"
