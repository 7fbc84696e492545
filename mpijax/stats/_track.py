"""The state that ``RunningChains`` keeps for draws without weights.

``draws`` is the number of draws in each chain so far, and may be traced.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays.scaling import exponent_of, lowest_exponent, scaled
from .._summaries.records import ScaledSum
from .._summaries.spread import Spread
from ._correlation_time import BLOCKS, block_length, summary_of_blocks
from ._layout import along_draws
from ._mixing import summed_autocovariance


def inner(a: Array, b: Array) -> Array:
    return (a.conj() * b).real


def extended_ends(first: Array, last: Array, draws: Array, x: Array) -> tuple[Array, Array]:
    """Returns the first and the latest draws of each chain, after appending the draws ``x``."""
    added = x.shape[1]
    places = jnp.arange(first.shape[1], dtype=jnp.int32) - draws
    first = jnp.where(along_draws(places < 0, x), first, x[:, places.clip(0, added - 1)])
    return first, lax.slice_in_dim(lax.concatenate([last, x], 1), added, None, axis=1)


def extended_blocks(blocks: Array, draws: Array, x: Array) -> Array:
    """Returns the sums of the blocks, after appending the draws ``x``."""
    length = block_length(draws + x.shape[1])
    merged = jnp.arange(BLOCKS, dtype=jnp.int32) // (length // block_length(draws))
    blocks = jnp.zeros_like(blocks).at[:, merged].add(blocks)
    return blocks.at[:, (draws + jnp.arange(x.shape[1], dtype=jnp.int32)) // length].add(x)


def new_products(covariance: Callable[..., Array], latest: list[Array], new: list[Array]) -> Array:
    """Returns for each lag the sum of the products in which a new draw takes part.

    ``covariance`` takes one or two series and a number of lags. ``latest`` holds the stored draws
    of those series, and ``new`` holds the draws that follow.
    """
    kept, added = latest[0].shape[1], new[0].shape[1]
    joined = [lax.concatenate(pair, 1) for pair in zip(latest, new, strict=True)]
    products = covariance(*joined, kept + 1) * (kept + added)
    # Subtract the products among the stored draws, which have been counted already.
    return products - covariance(*latest, kept + 1) * kept if kept else products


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
        blocks: Sums of consecutive draws, of shape (chains, BLOCKS, ...). When all blocks are
            full, adjacent blocks are merged, which doubles the block length.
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
            zeros(1), exponent, zeros(max_lag), zeros(max_lag), zeros(BLOCKS), products, zeros(1)
        )

    def _centred_edge(self, x: Array, draws: Array) -> Array:
        """Centres and scales draws that are ordered from one end of the chains inwards.

        Entries beyond the number of draws so far become zero.
        """
        exists = along_draws(jnp.arange(x.shape[1]) < draws, x)
        return jnp.where(exists, scaled(x - self.centre, -self.exponent), 0)

    def _sum(self) -> Array:
        return self.blocks.sum(1, keepdims=True)

    def _with_shifted_sums(self, draws: Array, step: Array) -> "_Track":
        """Rewrites the sums as if the centre were larger by ``step * 2**exponent``."""
        lengths = block_length(draws)
        lengths = jnp.clip(draws - lengths * jnp.arange(BLOCKS, dtype=jnp.int32), 0, lengths)
        edges = self._centred_edge(self.first, draws) + self._centred_edge(
            jnp.flip(self.last, 1), draws
        )
        unpaired = jnp.pad(jnp.cumsum(edges, 1), [(0, 0), (1, 0)] + [(0, 0)] * (edges.ndim - 2))
        pairs = jnp.maximum(draws - jnp.arange(len(self.products), dtype=jnp.int32), 0)
        change = inner(step, along_draws(pairs, step) * step - (2 * self._sum() - unpaired))
        blocks = self.blocks - along_draws(lengths, step) * step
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
        track = self._recentred(draws, x)
        before = jnp.flip(track._centred_edge(jnp.flip(track.last, 1), draws), 1)
        new = scaled(x - track.centre, -track.exponent)
        first, last = extended_ends(self.first, self.last, draws, x)
        return track._replace(
            first=first,
            last=last,
            blocks=extended_blocks(track.blocks, draws, new),
            products=track.products + new_products(summed_autocovariance, [before], [new]),
            unbounded=self.unbounded + jnp.where(jnp.isfinite(x), 0, x).sum(1, keepdims=True),
        )

    def summary(self, draws: Array) -> Any:
        """Returns the summaries of the whole chains, of the split chains, and of the blocks."""
        step = self._sum() / draws
        centred, mean = (
            self._with_shifted_sums(draws, step),
            self.centre + scaled(step, self.exponent),
        )
        mean = jnp.where(self.unbounded == 0, mean, self.unbounded)
        products, exponent = centred.products / draws, 2 * self.exponent
        whole = Spread(lax.squeeze(mean, [1]), (0,)), ScaledSum(products[:1], exponent)

        length = block_length(draws)
        # Split each chain at the block boundary that is nearest to its middle.
        cut = (draws // 2 + length // 2) // length
        early = along_draws(jnp.arange(BLOCKS) < cut, step)
        excess = jnp.where(early, centred.blocks, 0).sum(1)
        offsets = excess / jnp.maximum(cut * length, 1), -excess / (draws - cut * length)
        means = lax.concatenate([mean[:, 0] + scaled(o, self.exponent) for o in offsets], 0)
        # The difference between the means of the two halves contributes to the products at each
        # lag. Remove that contribution, to get the autocovariance within the halves. The two
        # offsets have opposite signs, so their inner product is negative.
        share = 1 - 3 * jnp.arange(len(products), dtype=products.dtype) / draws
        within = products + along_draws(share, step)[0] * inner(*offsets).sum(0)
        within = within.at[0].max(0)
        halves = Spread(means, (0,)), ScaledSum(2 * within, exponent)
        return whole, halves, summary_of_blocks(centred.blocks, draws, self.exponent)

    @staticmethod
    def layout(by_chain: Any, shared: Any) -> "_Track":
        """Puts ``by_chain`` in the fields that have an entry for each chain, else ``shared``."""
        return _Track(by_chain, shared, by_chain, by_chain, by_chain, shared, by_chain)

    @property
    def max_lag(self) -> int:
        return self.first.shape[1]

    def one_draw(self) -> str:
        """Describes the dtype and the shape of one draw of all chains."""
        return f"{self.centre.dtype}{self.centre.shape}"
