"""Accumulates the statistics of Markov chains whose draws are too many to store.

In this file, ``draws`` is the number of draws in each chain so far, and may be traced.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from .._arrays.leaves import PyTree
from .._arrays.scaling import exponent_of, lowest_exponent, scaled
from .._platform import checks
from .._primitive.eager import public
from .._primitive.modes import strict_modes_off
from .._spmd.global_arrays import ShardingRule, call_globally, local_mesh, local_unless_global
from .._summaries.merging import merge
from .._summaries.records import BoundedCount, Count, ScaledSum
from .._summaries.spread import Spread
from ..comm import CommLike
from ._layout import as_draws
from ._mixing import MIN_DRAWS, Mixing, summed_autocovariance
from .chains import ChainStats

# Each chain keeps this many sums of consecutive draws. When all blocks are full, adjacent blocks
# are merged, which doubles the block length.
_BLOCKS = 64


def _block_length(draws: Array) -> Array:
    """Returns the smallest power of two for which ``_BLOCKS`` blocks hold all the draws."""
    return jnp.int32(1) << (32 - lax.clz(jnp.maximum(draws - 1, 0) // _BLOCKS))


def _along_draws(x: Array, like: Array) -> Array:
    """Reshapes a vector to broadcast along axis 1 of ``like``, which is the axis of draws."""
    return lax.expand_dims(x, [0, *range(2, like.ndim)])


def _inner(a: Array, b: Array) -> Array:
    return (a.conj() * b).real


class _Track(NamedTuple):
    """The state that ``RunningChains`` keeps for one leaf.

    ``blocks`` and ``products`` are sums over the centred draws ``(x - centre) / 2**exponent``.

    Attributes:
        centre: A value near each chain's mean, so that the sums do not cancel. Its shape is
            (chains, 1, ...).
        exponent: The scale of the centred draws, of shape (...).
        first: The first draws of each chain, of shape (chains, max_lag, ...). They lack an earlier
            partner at some lags, which matters when the centre moves.
        last: The latest draws of each chain, with the same shape. They lack a later partner at some
            lags, and will pair with the next draws.
        blocks: Sums of consecutive draws, of shape (chains, _BLOCKS, ...). They yield the means of
            the two halves of a chain.
        products: For each lag, the sum of the products of draws that are that far apart, over all
            chains. Its shape is (max_lag + 1, ...).
        unbounded: The sum of the draws that are not finite, with the shape of ``centre``.
    """

    centre: Array
    exponent: Array
    first: Array
    last: Array
    blocks: Array
    products: Array
    unbounded: Array

    @staticmethod
    def empty(x: Array, max_lag: int) -> "_Track":
        def zeros(length: int) -> Array:
            return jnp.zeros((len(x), length, *x.shape[2:]), x.dtype)

        exponent = jnp.full(x.shape[2:], lowest_exponent(x.dtype), jnp.int32)
        products = jnp.zeros((max_lag + 1, *x.shape[2:]), x.real.dtype)
        return _Track(
            zeros(1), exponent, zeros(max_lag), zeros(max_lag), zeros(_BLOCKS), products, zeros(1)
        )

    def _centred_edge(self, x: Array, draws: Array) -> Array:
        """Centres and scales draws that are ordered from one end of the chains inwards.

        Entries beyond the number of draws so far become zero.
        """
        exists = _along_draws(jnp.arange(x.shape[1]) < draws, x)
        return jnp.where(exists, scaled(x - self.centre, -self.exponent), 0)

    def _sum(self) -> Array:
        return self.blocks.sum(1, keepdims=True)

    def _with_shifted_sums(self, draws: Array, step: Array) -> "_Track":
        """Rewrites the sums as if the centre were larger by ``step * 2**exponent``."""
        lengths = _block_length(draws)
        lengths = jnp.clip(draws - lengths * jnp.arange(_BLOCKS, dtype=jnp.int32), 0, lengths)
        edges = self._centred_edge(self.first, draws) + self._centred_edge(
            jnp.flip(self.last, 1), draws
        )
        unpaired = jnp.pad(jnp.cumsum(edges, 1), [(0, 0), (1, 0)] + [(0, 0)] * (edges.ndim - 2))
        pairs = jnp.maximum(draws - jnp.arange(len(self.products), dtype=jnp.int32), 0)
        change = _inner(step, _along_draws(pairs, step) * step - (2 * self._sum() - unpaired))
        blocks = self.blocks - _along_draws(lengths, step) * step
        return self._replace(blocks=blocks, products=self.products + change.sum(0))

    def _recentred(self, draws: Array, x: Array) -> "_Track":
        """Prepares for the new draws ``x``, without adding them.

        The centre moves to the mean of the old and new draws, and the exponent grows to cover
        ``x``.
        """
        old = jnp.where(draws == 0, lax.slice_in_dim(x, 0, 1, axis=1), self.centre)
        total = draws + x.shape[1]
        centre = old + scaled(self._sum() / total, self.exponent)
        centre += ((x - old) / total).sum(1, keepdims=True)
        sizes = jnp.maximum(abs(x - centre), abs(centre - old))
        exponent = jnp.maximum(self.exponent, exponent_of(jnp.max(sizes, (0, 1), initial=0)))
        gap = self.exponent - exponent
        blocks, products = scaled(self.blocks, gap), scaled(self.products, 2 * gap)
        rescaled = self._replace(centre=old, exponent=exponent, blocks=blocks, products=products)
        return rescaled._with_shifted_sums(draws, scaled(centre - old, -exponent))._replace(
            centre=centre
        )

    @jax.jit
    def extended(self, draws: Array, x: Array) -> "_Track":
        """Returns the state after appending the draws ``x``."""
        track, added, kept = self._recentred(draws, x), x.shape[1], self.first.shape[1]
        before = jnp.flip(track._centred_edge(jnp.flip(track.last, 1), draws), 1)
        new, lags = scaled(x - track.centre, -track.exponent), kept + 1
        # Sum the products over the stored latest draws and the new draws. Then subtract the
        # products among the stored draws, which have been counted already.
        products = summed_autocovariance(lax.concatenate([before, new], 1), lags) * (kept + added)
        if kept:
            products -= summed_autocovariance(before, lags) * kept

        length = _block_length(draws + added)
        merged = jnp.arange(_BLOCKS, dtype=jnp.int32) // (length // _block_length(draws))
        blocks = jnp.zeros_like(track.blocks).at[:, merged].add(track.blocks)
        blocks = blocks.at[:, (draws + jnp.arange(added, dtype=jnp.int32)) // length].add(new)

        places = jnp.arange(kept, dtype=jnp.int32) - draws
        first = jnp.where(_along_draws(places < 0, x), self.first, x[:, places.clip(0, added - 1)])
        last = lax.slice_in_dim(lax.concatenate([self.last, x], 1), added, None, axis=1)
        return track._replace(
            first=first,
            last=last,
            blocks=blocks,
            products=track.products + products,
            unbounded=self.unbounded + jnp.where(jnp.isfinite(x), 0, x).sum(1, keepdims=True),
        )

    def summary(self, draws: Array) -> Any:
        """Returns a pair of summaries for ``Mixing.of`` for whole chains, and for split chains."""
        step = self._sum() / draws
        centred, mean = (
            self._with_shifted_sums(draws, step),
            self.centre + scaled(step, self.exponent),
        )
        mean = jnp.where(self.unbounded == 0, mean, self.unbounded)
        products, exponent = centred.products / draws, 2 * self.exponent
        whole = Spread(lax.squeeze(mean, [1]), (0,)), ScaledSum(products[:1], exponent)

        length = _block_length(draws)
        # Split each chain at the block boundary that is nearest to its middle.
        cut = (draws // 2 + length // 2) // length
        early = _along_draws(jnp.arange(_BLOCKS) < cut, step)
        excess = jnp.where(early, centred.blocks, 0).sum(1)
        offsets = excess / (cut * length), -excess / (draws - cut * length)
        means = lax.concatenate([mean[:, 0] + scaled(o, self.exponent) for o in offsets], 0)
        # The difference between the means of the two halves contributes to the products at each
        # lag. Remove that contribution, to get the autocovariance within the halves. The two
        # offsets have opposite signs, so their inner product is negative.
        share = 1 - 3 * jnp.arange(len(products), dtype=products.dtype) / draws
        within = products + _along_draws(share, step)[0] * _inner(*offsets).sum(0)
        within = within.at[0].max(0)
        return whole, (Spread(means, (0,)), ScaledSum(2 * within, exponent))


def _finish(draws: Array, count: Array, whole: Any, halves: Any) -> ChainStats:
    """Computes the statistics of one leaf from the merged results of ``_Track.summary``."""
    pooled, mixing = Mixing.of(*whole), Mixing.of(*halves)
    exponent = (whole[1].exponent[0] >> 1) + pooled.gap
    variance, total = pooled.pooled_variance(), pooled.chains * draws
    half = jnp.maximum(draws // 2, 2).astype(variance.dtype)
    is_short, is_nan = draws < MIN_DRAWS, jnp.isnan(variance)
    ess = jnp.where(is_nan, jnp.nan, jnp.where(is_short, pooled.chains, mixing.ess(half)))
    r_hat = jnp.where(is_short, jnp.where(variance == 0, 1, jnp.nan), mixing.r_hat(half))
    error = scaled(jnp.sqrt(variance * total / (total - 1) / ess), exponent)
    variance = scaled(scaled(variance, exponent), exponent)
    mean = jnp.where(total > 0, whole[0].mean, jnp.nan)
    return ChainStats(mean, variance, error, total / ess, ess, r_hat, count)


def _specs_of_track(specs: dict[str, Any]) -> Any:
    """Shards the fields that have an entry for each chain as the draws ``x`` are sharded."""
    chains, whole = PartitionSpec(specs["x"][0]), PartitionSpec()
    return _Track(*[whole if f in ("exponent", "products") else chains for f in _Track._fields])  # type: ignore[arg-type]


def _extended(track: _Track, draws: Array, x: Array, *, comm: CommLike) -> _Track:
    return track.extended(draws, x)


def _extend(track: _Track, draws: Array, x: Array) -> _Track:
    """Appends the draws ``x``. For a global array, XLA combines the sums over the chains."""
    if mesh := local_mesh(arrays := {"track": track, "draws": draws, "x": x}):
        return call_globally(_extended, ShardingRule(like=_specs_of_track), mesh, {}, arrays)
    return track.extended(draws, x)


def _is_track(node: Any) -> bool:
    return isinstance(node, _Track)


def _map_tracks(function: Any, *trees: PyTree) -> PyTree:
    return jax.tree.map(function, *trees, is_leaf=_is_track)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RunningChains:
    """Accumulates the statistics of Markov chains, in memory that does not grow with the draws.

    Create it with ``RunningChains.of``. It is immutable, so its methods return new objects. It is a
    pytree, so it can be the carry of a ``scan``. Only ``stats`` communicates. For each chain and
    observable it stores ``2 * max_lag + 66`` numbers. It has no public attributes.

    Examples:
        On two ranks with one chain each, as rank 0 sees it:

        >>> x = jnp.array([[0.0, 2.0] * 4]) + mpijax.rank()
        >>> result = mpijax.stats.RunningChains.of(x, max_lag=2).update(x).stats()
        >>> round(float(result.mean), 3), int(result.count)
        (1.5, 32)
    """

    _draws: Array
    _count: Count
    _tracks: PyTree

    @staticmethod
    @local_unless_global
    @strict_modes_off()
    def of(x: PyTree, *, max_lag: int) -> "RunningChains":
        """Starts accumulating from the first draws of this rank's chains.

        Args:
            x: An array of shape (chains, draws, ...), or a pytree of such arrays with the same
                numbers of chains and draws. Pass ``x[:, :0]`` to start without draws.
            max_lag: The largest lag at which autocorrelations are kept. It should be well above
                ``tau``, and must be the same on all ranks.

        Returns:
            An accumulator that has seen the draws.

        Communication:
            None.
        """
        empty = functools.partial(_Track.empty, max_lag=checks.within(max_lag, "max_lag", 0, 2**30))
        tracks = jax.tree.map(empty, as_draws(x)[0])
        return RunningChains(jnp.int32(0), Count.of((0,), (0,), None), tracks).update(x)

    @local_unless_global
    @strict_modes_off()
    def update(self, x: PyTree) -> "RunningChains":
        """Appends the next draws of the same chains.

        Args:
            x: The draws, of shape (chains, draws, ...). Only the number of draws may differ from
                the earlier batches.

        Returns:
            An accumulator that has seen the earlier draws and then ``x``.

        Raises:
            ValueError: If the structure, dtypes or other axes differ from the earlier batches.

        Communication:
            None.
        """
        x, (chains, draws) = as_draws(x)
        expected = _map_tracks(
            lambda track: f"{track.centre.dtype}{track.centre.shape}", self._tracks
        )
        given = jax.tree.map(lambda a: f"{a.dtype}{(len(a), 1, *a.shape[2:])}", x)
        if given != expected:
            raise ValueError(
                "mpijax: x must continue the same chains, with the same structure, dtypes and "
                f"shapes. One draw so far is {expected}, but one draw of x is {given}."
            )
        if draws == 0:
            return self
        tracks = _map_tracks(lambda track, leaf: _extend(track, self._draws, leaf), self._tracks, x)
        count = self._count.plus(Count.of((chains * draws,), (0,), None))
        return RunningChains(self._draws + draws, count, tracks)

    @public(sharding=ShardingRule())
    def stats(self, *, comm: CommLike = None) -> PyTree:
        """Computes the statistics of ``chain_stats`` for the draws of all ranks so far.

        ``mean``, ``variance`` and ``count`` equal those of ``chain_stats``, up to rounding. The
        other fields differ slightly, because the draws in the middle of a chain, where it is split,
        are no longer stored.

        Args:
            comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
                program the arrays' mesh.

        Returns:
            A ``ChainStats``, or for a pytree a ``ChainStats`` at each leaf. All ranks get the same
            result.

        Raises:
            jax.errors.JaxRuntimeError: On all ranks, if they have added different numbers of draws.

        Communication:
            Collective: one allreduce. For each observable, it carries a few moments and two numbers
            for each lag.
        """
        draws = self._draws
        summaries = _map_tracks(lambda track: track.summary(draws), self._tracks)
        count = BoundedCount(self._count.words, BoundedCount.of(0).limit)
        lags = {len(t.products) - 1 for t in jax.tree.leaves(self._tracks, is_leaf=_is_track)}
        count, merged = merge(
            "RunningChains.stats",
            comm,
            (count, summaries),
            f"max_lag={min(lags)}",
            agreed=("the number of draws", draws),
        )
        return _map_tracks(
            lambda _, m: _finish(draws, count.as_integer(), *m), self._tracks, merged
        )

    def __repr__(self) -> str:
        return f"RunningChains(draws={self._draws})"
