"""Accumulates the mean and variance of samples that arrive in batches."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.leaves import PyTree, as_arrays, widened
from .._primitive.eager import public
from .._primitive.modes import strict_modes_off
from .._spmd.global_arrays import ShardingRule, call_globally, local_mesh, local_unless_global
from .._spmd.splits import Rows
from .._summaries.merging import local_result, merge
from .._summaries.records import Count
from .._summaries.samples import as_array
from ..comm import CommLike
from . import _printing
from ._layout import as_rows, per_row
from ._running_moments import Batch, _Compensated, _Running

# Pickles name these two classes as members of this module.
_Compensated.__module__ = _Running.__module__ = __name__


@jax.jit
def _moments_of_batch(x: Array, weights: Array | None) -> _Running:
    each = None if weights is None else per_row(weights, x).astype(x.real.dtype)
    return local_result(Batch(x, each))


def _of_local_samples(x: PyTree, weights: Array | None) -> "Moments":
    x = jax.tree.map(lambda leaf: jnp.atleast_1d(widened(leaf)), as_arrays(x))
    weights = None if weights is None else jnp.atleast_1d(as_array(weights, "weights"))
    if weights is not None and jnp.iscomplexobj(weights):
        raise TypeError("mpijax: weights must be real")
    if weights is not None and weights.ndim != 1:
        raise ValueError(f"mpijax: weights has shape {weights.shape}, but must be (samples,)")
    rows = len(jax.tree.leaves(x)[0] if weights is None else weights)
    running = jax.tree.map(lambda leaf: _moments_of_batch(leaf, weights), as_rows(x, rows, "x"))
    return Moments(Count.of((rows,), (0,), None), running)


def _of_all_shards(x: PyTree, weights: Array | None, *, comm: CommLike) -> "Moments":
    """Returns the moments of a global array. They are replicated, and describe the whole array."""
    return _of_local_samples(x, weights).allreduce(comm=comm)


def _map_running(function: Any, *trees: PyTree) -> PyTree:
    return jax.tree.map(function, *trees, is_leaf=lambda node: isinstance(node, _Running))


def _raise_if_overflowed(high_bits: Any) -> np.ndarray:
    if np.any(high_bits):
        raise OverflowError(
            "mpijax: Moments.count is past 2**31 and does not fit in int32; read it outside jit, "
            "or enable jax_enable_x64"
        )
    return np.zeros_like(high_bits)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Moments:
    """The running count, mean and variance of samples.

    Create it with ``Moments.of``. It is immutable, so its methods return new objects. It is a
    pytree, so it can be the carry of a ``scan``. Only ``allreduce`` communicates: until then, each
    rank's object describes that rank's samples. The sums are compensated, so they stay accurate
    over many updates in float32. The mean and the variance can be differentiated by the samples and
    by the weights, including weights of zero.

    Attributes:
        count: The number of samples.
        mean: The weighted mean of each leaf.
        variance: The weighted variance of each leaf, with ddof 0.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> x = jnp.array([0.0, 2.0]) + mpijax.rank()
        >>> moments = mpijax.stats.Moments.of(x).update(x + 4)
        >>> float(moments.mean)
        3.0
        >>> total = moments.allreduce()
        >>> int(total.count), float(total.mean), float(total.variance)
        (8, 3.5, 5.25)
    """

    _count: Count
    _running: PyTree

    @staticmethod
    @local_unless_global
    @strict_modes_off()
    def of(x: PyTree, weights: Array | None = None) -> "Moments":
        """Computes the moments of a first batch of samples.

        Args:
            x: An array of shape (samples, ...), or a pytree of such arrays. A scalar is one sample.
                Pass ``x[:0]`` to start without samples.
            weights: Real weights of shape (samples,). By default each weight is 1.

        Returns:
            The moments of the batch.

        Raises:
            TypeError: If the weights are complex.
            ValueError: If the weights are not a vector, or the numbers of samples differ.

        Communication:
            None.
        """
        if mesh := local_mesh(arrays := {"x": x, "weights": weights}):
            return call_globally(_of_all_shards, Rows(("x", "weights")), mesh, {}, arrays)
        return _of_local_samples(x, weights)

    def update(self, x: PyTree, weights: Array | None = None) -> "Moments":
        """Adds a batch of samples.

        Args:
            x: The samples, as for ``of``. Each sample has the same shape as the earlier samples.
            weights: Real weights of shape (samples,). By default each weight is 1.

        Returns:
            The moments of the earlier samples and the batch together.

        Communication:
            None.
        """
        return self.merge(Moments.of(x, weights))

    @local_unless_global
    @strict_modes_off()
    def merge(self, other: "Moments") -> "Moments":
        """Combines these moments with those of other samples.

        Args:
            other: The moments of samples with the same pytree structure and shapes.

        Returns:
            The moments of both sets of samples together.

        Raises:
            ValueError: If the samples have different shapes.

        Communication:
            None.
        """
        return Moments(
            self._count.plus(other._count),
            _map_running(_Running.merge, self._running, other._running),
        )

    @public(sharding=ShardingRule())
    def allreduce(self, *, comm: CommLike = None) -> "Moments":
        """Combines the moments of all ranks.

        Args:
            comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
                program the arrays' mesh.

        Returns:
            The moments of the samples of all ranks. All ranks get the same result.

        Communication:
            Collective: one allreduce of the count, and of a few numbers for each observable.
        """
        local = self._count, _map_running(_Running.summary, self._running)
        return Moments(*merge("Moments.allreduce", comm, local))

    @property
    @local_unless_global
    def mean(self) -> PyTree:
        """The weighted mean of each leaf, which is NaN while the total weight is zero."""
        return _map_running(lambda r: r.nan_if_empty(r.mean), self._running)

    @property
    @local_unless_global
    def variance(self) -> PyTree:
        """The weighted variance of each leaf with ddof 0, or NaN while the total weight is zero."""
        return _map_running(lambda r: r.nan_if_empty(r.variance), self._running)

    @property
    def count(self) -> Any:
        """The exact number of samples, whatever their weights.

        Under ``jit`` without ``jax_enable_x64``, a count of 2³¹ or more raises an error.
        """
        words = self._count.words
        if not isinstance(words, jax.core.Tracer):
            return np.asarray(words, np.int64) @ np.array([1, 2**32])
        count = self._count.as_integer()
        if count.dtype == jnp.int64:
            return count
        # An int32 cannot hold a count that has any of these bits set. Adding the result of the
        # `cond`, which is zero, keeps the check from being removed as dead code.
        high = (words[..., 1] | words[..., 0] >> 31).astype(count.dtype)
        return count + jax.lax.cond(
            high.any(),
            lambda: jax.pure_callback(_raise_if_overflowed, high, high, vmap_method="expand_dims"),
            lambda: high,
        )

    def __repr__(self) -> str:
        if not _printing.printable(*jax.tree.leaves(self)):
            return "Moments(...)"
        return f"Moments(count={self.count}, mean={self.mean}, variance={self.variance})"
