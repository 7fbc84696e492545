"""Accumulates the statistics of Markov chains whose draws are too many to store.

In this file, ``draws`` is the number of draws in each chain so far, and may be traced.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from .._arrays.leaves import PyTree
from .._arrays.scaling import scaled_far
from .._platform import checks
from .._primitive.eager import public
from .._primitive.modes import strict_modes_off
from .._spmd.axes import as_varying, varying_axes
from .._spmd.global_arrays import ShardingRule, call_globally, local_mesh, local_unless_global
from .._summaries.merging import merge
from .._summaries.records import BoundedCount, Count
from .._summaries.spread import SpreadResult
from ..comm import CommLike
from ._correlation_time import Variance, correlation_time
from ._layout import as_chain_weights, as_draws
from ._mixing import MIN_DRAWS, Mixing
from ._track import _Track
from ._weighted_track import _WeightedTrack
from .chains import ChainStats

# Pickles name these two classes as members of this module.
_Track.__module__ = _WeightedTrack.__module__ = __name__


def _finish(draws: Array, count: Array, merged: Any, weight_sums: Any = None) -> ChainStats:
    """Computes the statistics of one leaf from the merged results of ``_Track.summary``."""
    whole, halves, blocks = merged
    variance, mixing = Variance.pooled(*whole), Mixing.of(*halves)
    tau = correlation_time(draws, variance, whole[0], mixing, blocks, weight_sums)
    total = whole[0].weight * draws
    r_hat = jnp.where(
        draws < MIN_DRAWS,
        jnp.where(variance.value == 0, 1, jnp.nan),
        mixing.r_hat(jnp.maximum(draws // 2, 2).astype(tau.dtype)),
    )
    error = variance.root(tau / (total - 1))
    mean = jnp.where(total > 0, whole[0].mean, jnp.nan)
    unscaled = scaled_far(variance.value, 2 * variance.exponent)
    return ChainStats(mean, unscaled, error, tau, total / tau, r_hat, count)


def _finish_weighted(
    draws: Array, count: Array, means: SpreadResult, merged: tuple[Any, ...]
) -> ChainStats:
    """Computes the statistics of one leaf from the merged results of ``_WeightedTrack.summary``."""
    series, squares, squared_weights, weight_sums = merged
    total, exponent = count.astype(squares.value.dtype), squares.exponent >> 1
    variance = jnp.maximum(squares.value / means.weight, 0)
    std = Variance(variance, exponent).root(total / (total - 1))
    kish = means.weight**2 / squared_weights
    linear = _finish(draws, count, series, weight_sums)
    return linear._weighted(means.mean, scaled_far(variance, 2 * exponent), std, kish)


def _extended(track: Any, draws: Array, x: Array, log_w: Array | None, *, comm: CommLike) -> Any:
    if x.shape[1] == 0:
        # Give the state the type that it has after real draws, as the carry of a loop needs.
        return jax.tree.map(lambda leaf: as_varying(leaf, varying_axes(x)), track)
    return track.extended(draws, x) if log_w is None else track.extended(draws, x, log_w)


def _specs_of_track(specs: dict[str, Any]) -> Any:
    """Shards the fields that have an entry for each chain as the draws ``x`` are sharded."""
    return specs["track"].layout(PartitionSpec(specs["x"][0]), PartitionSpec())


def _extend(track: Any, draws: Array, x: Array, log_w: Array | None) -> Any:
    """Appends the draws ``x``. For a global array, XLA combines the sums over the chains."""
    if mesh := local_mesh(arrays := {"track": track, "draws": draws, "x": x, "log_w": log_w}):
        return call_globally(_extended, ShardingRule(like=_specs_of_track), mesh, {}, arrays)
    return _extended(track, draws, x, log_w, comm=None)


def _is_track(node: Any) -> bool:
    return isinstance(node, _Track | _WeightedTrack)


def _map_tracks(function: Any, *trees: PyTree) -> PyTree:
    return jax.tree.map(function, *trees, is_leaf=_is_track)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RunningChains:
    """Accumulates the statistics of Markov chains, in memory that does not grow with the draws.

    Create it with ``RunningChains.of``. It is immutable, so its methods return new objects. It is a
    pytree, so it can be the carry of a ``scan``. Only ``stats`` communicates. For each chain and
    observable it stores ``2 * max_lag + 66`` numbers, and about as many for each chain's weights.
    It has no public attributes.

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
    def of(x: PyTree, log_weights: Array | None = None, *, max_lag: int) -> "RunningChains":
        """Starts accumulating from the first draws of this rank's chains.

        Args:
            x: An array of shape (chains, draws, ...), or a pytree of such arrays with the same
                numbers of chains and draws. Pass ``x[:, :0]`` to start without draws.
            log_weights: The log weights of the draws, as in ``chain_stats``. If they are given
                here, every ``update`` needs them too, up to the same constant.
            max_lag: The largest lag at which autocorrelations are kept, the same on all ranks. The
                error is most precise if ``max_lag`` is well above ``tau``.

        Returns:
            An accumulator that has seen the draws.

        Communication:
            None.
        """
        max_lag, x = checks.within(max_lag, "max_lag", 0, 2**30), as_draws(x)[0]
        empty: Any = _Track.empty
        if log_weights is not None:
            empty = functools.partial(_WeightedTrack.empty, log_w=as_chain_weights(log_weights, x))
        tracks = jax.tree.map(lambda leaf: empty(leaf, max_lag=max_lag), x)
        # Hide the zeros from XLA, which would take seconds to fold the first update's sums of them.
        tracks = jax.lax.optimization_barrier(tracks)
        start = RunningChains(jnp.int32(0), Count.of((0,), (0,), None), tracks)
        return start.update(x, log_weights)

    def _leaves(self) -> list[Any]:
        return jax.tree.leaves(self._tracks, is_leaf=_is_track)

    def _is_weighted(self) -> bool:
        return isinstance(self._leaves()[0], _WeightedTrack)

    @local_unless_global
    @strict_modes_off()
    def update(self, x: PyTree, log_weights: Array | None = None) -> "RunningChains":
        """Appends the next draws of the same chains.

        Args:
            x: The draws, of shape (chains, draws, ...). Only the number of draws may differ from
                the earlier batches.
            log_weights: The log weights of the draws, if the earlier batches had weights.

        Returns:
            An accumulator that has seen the earlier draws and then ``x``.

        Raises:
            ValueError: If the structure, dtypes or other axes differ from the earlier batches, or
                if only some batches have weights.

        Communication:
            None.
        """
        x, (chains, draws) = as_draws(x)
        if self._is_weighted() != (log_weights is not None):
            raise ValueError(
                "mpijax: pass log_weights to RunningChains.of and to every update, or to none of "
                "them. To start without draws, pass x[:, :0] and log_weights[:, :0]."
            )
        log_w = None if log_weights is None else as_chain_weights(log_weights, x)
        expected = _map_tracks(lambda track: track.one_draw(), self._tracks)
        given = jax.tree.map(lambda a: f"{a.dtype}{(len(a), 1, *a.shape[2:])}", x)
        if given != expected:
            raise ValueError(
                "mpijax: x must continue the same chains, with the same structure, dtypes and "
                f"shapes. One draw so far is {expected}, but one draw of x is {given}."
            )
        tracks = _map_tracks(lambda t, leaf: _extend(t, self._draws, leaf, log_w), self._tracks, x)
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
            Collective: one allreduce, or two with weights. For each observable, they carry a few
            moments, and two numbers for each lag and for each of 64 blocks.
        """
        draws, tracks, name = self._draws, self._tracks, "RunningChains.stats"
        local = _map_tracks(
            lambda t: t.summary_of_mean() if self._is_weighted() else t.summary(draws), tracks
        )
        counted, merged = merge(
            name,
            comm,
            (BoundedCount(self._count.words, BoundedCount.of(0).limit), local),
            f"max_lag={self._leaves()[0].max_lag}",
            agreed=("the number of draws", draws),
        )
        count = counted.as_integer()
        if not self._is_weighted():
            return _map_tracks(lambda _, m: _finish(draws, count, m), tracks, merged)
        local = _map_tracks(lambda t, means: t.summary(draws, count, means), tracks, merged)
        series = merge(name, comm, local)
        return _map_tracks(lambda _, *m: _finish_weighted(draws, count, *m), tracks, merged, series)

    def __repr__(self) -> str:
        return f"RunningChains(draws={self._draws})"
