"""Pareto-smoothed importance sampling (Vehtari, Simpson, Gelman, Yao and Gabry, 2024)."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._ops.reduce import CountErrors
from .._platform import checks
from .._primitive.eager import public
from .._summaries.merging import merge
from .._summaries.records import BoundedCount
from .._summaries.samples import as_real
from ..collectives import allgather
from ..comm import CommLike, resolve
from ..logspace import log_softmax
from ._layout import as_log_weights

_SHORTEST_TAIL = 5
_ERRORS = CountErrors(
    if_limit_is_zero="r_eff must be positive",
    if_above_limit="max_tail is too small for {} weights; it must be at least "
    "min(n / 5, 3 * sqrt(n / r_eff))",
)


def _fit(excess: Array, in_tail: Array) -> tuple[Array, Array]:
    """Shape and scale of a generalised Pareto distribution, by Zhang and Stephens' estimator.

    ``excess`` ascends, and is zero before the tail.
    """
    length = in_tail.sum()
    n = length.astype(excess.dtype)
    points = 30 + jnp.floor(jnp.sqrt(n))
    index = jnp.arange(1, 31 + math.isqrt(len(excess)), dtype=excess.dtype)
    quartile = excess[len(excess) - length + (length + 2) // 4 - 1]
    grid = 1 / excess[-1] + (1 - jnp.sqrt(points / (jnp.minimum(index, points) - 0.5))) / (
        3 * quartile
    )

    def shape_for(theta: Array) -> Array:
        return jnp.log1p(-theta * excess).sum() / n

    shapes = jax.vmap(shape_for)(grid)
    likelihood = n * (jnp.log(-grid / shapes) - shapes - 1)
    theta = jnp.sum(grid * jax.nn.softmax(likelihood, where=index <= points))
    shape = shape_for(theta)
    return (n * shape + 5) / (n + 10), -shape / theta  # a weak prior draws the shape towards 1/2


def _smooth(largest: Array, tail_length: Array) -> tuple[Array, Array, Array]:
    """For ascending log weights: which of them change, to what, and k-hat."""
    top = largest[-1]
    gaps = largest - top
    cutoff = jnp.maximum(gaps[len(gaps) - 1 - tail_length], math.log(jnp.finfo(gaps.dtype).tiny))
    in_tail = gaps > cutoff
    length = in_tail.sum()
    usable = length >= _SHORTEST_TAIL
    excess = jnp.where(in_tail, jnp.exp(gaps) - jnp.exp(cutoff), 0)
    # Without a tail, fit anything finite, so that no NaN reaches a gradient.
    ramp = jnp.arange(1, len(gaps) + 1, dtype=gaps.dtype)
    shape, scale = _fit(jnp.where(usable, excess, ramp), in_tail | ~usable)

    above = jnp.where(in_tail, (ramp[::-1] - 0.5) / jnp.maximum(length, 1), 1)
    expected = scale * jnp.expm1(-shape * jnp.log(above)) / shape
    smoothed = top + jnp.minimum(jnp.log(expected + jnp.exp(cutoff)), 0)
    return in_tail & usable & jnp.isfinite(shape), smoothed, jnp.where(usable, shape, jnp.inf)


@public("max_tail")
def psis(
    log_w: Array, *, max_tail: int, r_eff: float | Array = 1.0, comm: CommLike = None
) -> tuple[Array, Array]:
    """Gives this rank's smoothed log weights, normalised over all ranks, and k-hat.

    Of n weights the largest ``min(n / 5, 3 * sqrt(n / r_eff))`` are smoothed. Each rank sends only
    its ``max_tail + 1`` largest, and all raise if the tail is longer than ``max_tail``. Estimates
    are unreliable when k-hat is above 0.7; it is infinite if the tail has fewer than five weights.
    """
    log_w, comm = as_log_weights(log_w), resolve(comm)
    max_tail, r_eff = checks.within(max_tail, "max_tail", 1, 2**31), as_real(r_eff, "r_eff")
    kept = max_tail + 1

    most = jnp.maximum(5.0 * max_tail, lax.stop_gradient(r_eff) * (max_tail**2 / 9))
    local = BoundedCount.of(len(log_w), jnp.where(r_eff > 0, most, 0))
    count = merge("psis", comm, local, f"max_tail={max_tail}", _ERRORS, agreed=("r_eff", r_eff))
    n = count.astype(log_w.dtype)
    tail_length = jnp.minimum(
        jnp.ceil(jnp.minimum(n / 5, 3 * jnp.sqrt(n / r_eff))).astype(int), max_tail
    )

    padded = lax.pad(log_w, jnp.array(-jnp.inf, log_w.dtype), [(0, kept, 0)])
    own, places = (part[::-1] for part in lax.top_k(padded, kept))
    candidates, has_nan = allgather((own, jnp.isnan(log_w).any()), comm=comm)
    order = jnp.argsort(candidates.ravel())[-kept:]
    changes, smoothed, k_hat = _smooth(candidates.ravel()[order], tail_length)

    is_own = changes & (order // kept == comm.rank)
    padded = padded.at[jnp.where(is_own, places[order % kept], len(padded) - 1)].set(smoothed)
    result = log_softmax(lax.slice_in_dim(padded, 0, len(log_w)), comm=comm)
    return jnp.where(~has_nan.any(), result, jnp.nan), jnp.where(has_nan.any(), jnp.nan, k_hat)
