"""The state that ``RunningChains`` keeps for draws with weights.

The error of a weighted mean is that of the series ``w * (x - mean)``, but the mean is known only at
the end. The state therefore follows two series, ``w * (x - centre)`` and ``w``, and their lagged
products. The sums about any other centre follow from those by linearity.

``draws`` is the number of draws in each chain so far, and may be traced.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays.scaling import exponent_of, lowest_exponent, scaled, times
from .._ops.merges import rescale
from .._summaries.records import ScaledSum, Total
from .._summaries.spread import Spread, SpreadResult
from ._correlation_time import BLOCKS, summary_of_weights
from ._layout import per_row
from ._mixing import summed_autocovariance, summed_cross_covariance
from ._track import _Track, extended_blocks, extended_ends, inner, new_products
from ._weights import Weights, scaled_weights, without_weightless


def _extended(series: tuple[Array, ...], draws: Array, new: Array) -> tuple[Array, ...]:
    first, last, blocks = series
    return *extended_ends(first, last, draws, new), extended_blocks(blocks, draws, new)


def _total(series: tuple[Array, ...]) -> Array:
    """Returns the sum of a series over all draws and chains, with those axes kept."""
    return series[2].sum((0, 1), keepdims=True)


class _WeightedTrack(NamedTuple):
    """The state of one leaf of shape (chains, draws, ...).

    Below, w is a weight in units of ``exp(shift)``, and d is ``(x - centre) / 2**exponent``. All
    arrays but ``shift`` have as many dimensions as the draws, so that they broadcast.

    Attributes:
        shift: The largest log weight on this rank so far.
        centre: A value near the weighted mean of this rank's draws, so that the sums do not cancel.
        exponent: The scale of the deviations.
        deviations: The first draws, the latest draws and the sums of blocks of ``w * d``, laid out
            as in ``_Track``.
        weights: The same three arrays for w.
        products: The sums over all chains of the lagged products of ``w * d`` with itself, of
            ``w * d`` with w (the mean of both orders), and of w with itself. Axis 1 is the lag.
        squares: The sum of ``w * |d|²``.
    """

    shift: Array
    centre: Array
    exponent: Array
    deviations: tuple[Array, ...]
    weights: tuple[Array, ...]
    products: tuple[Array, ...]
    squares: Array

    @staticmethod
    def empty(x: Array, log_w: Array, max_lag: int) -> "_WeightedTrack":
        real, shape, ones = x.real.dtype, x.shape[2:], (1,) * (x.ndim - 2)
        lengths = max_lag, max_lag, BLOCKS
        kinds = (shape, real), (shape, x.dtype), (ones, real)
        return _WeightedTrack(
            jnp.full((), -jnp.inf, jnp.promote_types(log_w.dtype, real)),
            jnp.zeros((1, 1, *shape), x.dtype),
            jnp.full((1, 1, *shape), lowest_exponent(real), jnp.int32),
            tuple(jnp.zeros((len(x), length, *shape), x.dtype) for length in lengths),
            tuple(jnp.zeros((len(x), length, *ones), real) for length in lengths),
            tuple(jnp.zeros((1, max_lag + 1, *rest), dtype) for rest, dtype in kinds),
            jnp.zeros((1, 1, *shape), real),
        )

    @staticmethod
    def layout(by_chain: Any, shared: Any) -> "_WeightedTrack":
        """Puts ``by_chain`` in the fields that have an entry for each chain, else ``shared``."""
        return _WeightedTrack(shared, shared, shared, by_chain, by_chain, shared, shared)

    @property
    def max_lag(self) -> int:
        return self.weights[0].shape[1]

    def one_draw(self) -> str:
        """Describes the dtype and the shape of one draw of all chains."""
        return f"{self.centre.dtype}{(len(self.weights[0]), *self.centre.shape[1:])}"

    def _moved(self, shift: Array, centre: Array, new_sizes: Any = 0) -> "_WeightedTrack":
        """Rewrites the sums for a larger ``shift`` and another centre.

        ``new_sizes`` is the largest ``sqrt(w) * |x - centre|`` of the draws that will be added.
        """
        # The weights shrink by root². One factor of the root goes with each deviation, so that the
        # draws whose weights have become negligible no longer set the scale.
        root = rescale(self.shift / 2, shift / 2).astype(self.squares.dtype)
        move = times(centre - self.centre, jnp.where(self.shift == -jnp.inf, 0, root))
        old_sizes = scaled(root, self.exponent)
        exponent = exponent_of(jnp.maximum(jnp.maximum(old_sizes, abs(move)), new_sizes))
        ratio, step = scaled(old_sizes, -exponent), scaled(move, -exponent)

        def square_about_centre(aa: Array, aw: Array, ww: Array) -> Array:
            return ratio**2 * aa - 2 * ratio * inner(step, aw) + inner(step, step) * ww

        aa, aw, ww = self.products
        pairs = zip(self.deviations, self.weights, strict=True)
        return _WeightedTrack(
            shift,
            centre,
            exponent,
            tuple(root * (ratio * a - step * w) for a, w in pairs),
            tuple(root**2 * w for w in self.weights),
            (
                root**2 * square_about_centre(aa, aw, ww),
                root**3 * (ratio * aw - step * ww),
                root**4 * ww,
            ),
            square_about_centre(self.squares, _total(self.deviations), _total(self.weights)),
        )

    @jax.jit
    def extended(self, draws: Array, x: Array, log_w: Array) -> "_WeightedTrack":
        """Returns the state after appending the draws ``x`` with the log weights ``log_w``."""
        x, real = without_weightless(x, log_w), self.squares.dtype
        own_shift, w = scaled_weights(log_w.astype(self.shift.dtype))
        shift = jnp.maximum(self.shift, own_shift)
        w = per_row(w * rescale(own_shift, shift), x).astype(real)
        old_weight = _total(self.weights) * rescale(self.shift, shift).astype(real)
        total = jnp.maximum(old_weight + w.sum(), 1)  # The largest weight is 1, unless all are 0.
        centre = jnp.zeros_like(self.centre)
        for _ in range(2):  # The second pass corrects the rounding error of the first pass.
            of_new = (w / total * (x - centre)).sum((0, 1), keepdims=True)
            centre += old_weight / total * (self.centre - centre) + of_new
        centre = lax.stop_gradient(centre)
        sizes = jnp.max(jnp.sqrt(w) * abs(x - centre), (0, 1), keepdims=True, initial=0)
        track = self._moved(shift, centre, sizes)

        a = scaled(w * (x - centre), -track.exponent)
        latest_a, latest_w = track.deviations[1], track.weights[1]
        added = (
            new_products(summed_autocovariance, [latest_a], [a]),
            new_products(summed_cross_covariance, [latest_a, latest_w], [a, w]),
            new_products(summed_autocovariance, [latest_w], [w]),
        )
        d = scaled(jnp.where(w > 0, x - centre, 0), -track.exponent)
        return track._replace(
            deviations=_extended(track.deviations, draws, a),
            weights=_extended(track.weights, draws, w),
            products=tuple(p + new[None] for p, new in zip(track.products, added, strict=True)),
            squares=track.squares + inner(a, d).sum((0, 1), keepdims=True),
        )

    def summary_of_mean(self) -> Spread:
        """Returns the summary whose merged result has the weighted mean and the total weight."""
        weight = _total(self.weights)
        mean = self.centre + scaled(_total(self.deviations) / jnp.maximum(weight, 1), self.exponent)
        of_one_draw = weight.reshape(1, 1).astype(self.shift.dtype)
        return Weights(self.shift, of_one_draw, None).summary_of(mean)

    def summary(self, draws: Array, count: Array, means: SpreadResult) -> tuple[Any, ...]:
        """Summarises the linearised draws, ``w * |x - mean|²``, w², and the chains' weights.

        ``means`` is the merged ``summary_of_mean``, and ``count`` the number of all ranks' draws.
        """
        shift = jnp.max(means.weight_shift, initial=-jnp.inf)  # All entries are equal.
        track = self._moved(shift, means.mean[None, None].astype(self.centre.dtype))
        exponent = track.exponent[0, 0]
        inverse_mean = (count / means.weight).astype(track.squares.dtype)
        first, last, blocks = (times(a, inverse_mean[None, None]) for a in track.deviations)
        zeros = jnp.zeros_like(blocks[:, :1])
        first, last = (scaled(end, track.exponent) for end in (first, last))
        products = track.products[0][0] * inverse_mean[None] ** 2
        series = _Track(zeros, exponent, first, last, blocks, products, zeros)
        squares = ScaledSum(track.squares[0, 0], 2 * exponent)
        of_draws, of_chains = Total(track.products[2][0, 0]), summary_of_weights(track.weights[2])
        return series.summary(draws), squares, of_draws, of_chains
