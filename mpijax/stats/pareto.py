"""Pareto-smoothed importance sampling (Vehtari, Simpson, Gelman, Yao and Gabry, 2024)."""

import math
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._ops.reduce import CountErrors
from .._platform import checks
from .._primitive.eager import public
from .._spmd.axes import choose
from .._spmd.splits import Rows
from .._summaries.merging import merge
from .._summaries.records import BoundedCount
from .._summaries.samples import as_real
from ..collectives import allgather
from ..comm import CommLike
from ..logspace import log_softmax
from ._layout import as_log_weights

_MIN_TAIL_LENGTH = 5
# ArviZ leaves a weight out of the tail if its ratio to the largest weight underflows in float64.
_LOWEST_CUTOFF = math.log(sys.float_info.min)
_ERRORS = CountErrors(
    if_limit_is_zero="r_eff must be positive",
    if_above_limit="max_tail is too small for {} weights; it must be at least "
    "min(n / 5, 3 * sqrt(n / r_eff))",
)


def _split_exponent(t: Array) -> tuple[Array, Array]:
    """Splits ``t`` into a part whose exponential is far from overflowing, and the remainder.

    Where the remainder is not zero, 1 is negligible beside the exponential of the first part.
    """
    capped = jnp.minimum(t, math.log(jnp.finfo(t.dtype).max) / 2)
    return capped, t - capped


def _nonzero(x: Array) -> Array:
    """Moves an exact zero aside, for a quotient that has a finite limit at zero."""
    return jnp.where(x == 0, x + jnp.finfo(x.dtype).eps, x)


def _fit_pareto(log_excess: Array, in_tail: Array) -> tuple[Array, Array]:
    """Fits a generalised Pareto distribution by Zhang and Stephens' estimator.

    ``log_excess`` holds the logarithms of the amounts by which the weights exceed the cutoff. Only
    the last entries count, which ``in_tail`` marks, and they are in ascending order. Returns the
    shape and the logarithm of the scale.

    The amounts may span more than the range of their dtype. So they are measured in units of their
    first quartile, and the largest amounts stay logarithms.
    """
    length = in_tail.sum()
    n = length.astype(log_excess.dtype)
    log_quartile = log_excess[len(log_excess) - length + (length + 2) // 4 - 1]
    capped, remainder = _split_exponent(jnp.where(in_tail, log_excess - log_quartile, 0))
    excess, remainder = jnp.where(in_tail, jnp.exp(capped), 0), remainder.sum()

    points = 30 + jnp.floor(jnp.sqrt(n))
    index = jnp.arange(1, 31 + math.isqrt(len(excess)), dtype=excess.dtype)
    steps = (1 - jnp.sqrt(points / (jnp.minimum(index, points) - 0.5))) / 3
    grid = _nonzero(jnp.exp(log_quartile - log_excess[-1]) + steps)

    def shape_for(theta: Array) -> Array:
        return (jnp.log1p(-theta * excess).sum() + remainder) / n

    shapes = jax.vmap(shape_for)(grid)
    likelihood = n * (jnp.log(-grid / shapes) - shapes - 1)
    theta = _nonzero(jnp.sum(grid * jax.nn.softmax(likelihood, where=index <= points)))
    shape = shape_for(theta)
    # Apply a weak prior, worth ten samples, that pulls the shape towards 1/2.
    return (n * shape + 5) / (n + 10), log_quartile + jnp.log(-shape / theta)


def _smooth_tail(largest: Array, tail_length: Array) -> tuple[Array, Array, Array]:
    """Replaces the tail of the log weights by the quantiles of a fitted Pareto distribution.

    ``largest`` holds the largest log weights in ascending order. Returns a mask of the entries to
    replace, their new values, and k-hat.
    """
    top = largest[-1]
    gaps = largest - top
    cutoff = jnp.maximum(gaps[len(gaps) - 1 - tail_length], _LOWEST_CUTOFF)
    in_tail = gaps > cutoff
    length = in_tail.sum()
    usable = length >= _MIN_TAIL_LENGTH
    # The excess is in units of the weight at the cutoff. Outside the tail, and if the tail is too
    # short, use a dummy ramp, so that no NaN reaches a gradient.
    ramp = jnp.arange(1, len(gaps) + 1, dtype=gaps.dtype)
    rise = jnp.where(in_tail & usable, gaps - cutoff, ramp / len(gaps))
    shape, log_scale = _fit_pareto(rise + jnp.log(-jnp.expm1(-rise)), in_tail | ~usable)

    above = jnp.where(in_tail, (ramp[::-1] - 0.5) / jnp.maximum(length, 1), 0.5)
    capped, remainder = _split_exponent(-_nonzero(shape) * jnp.log(above))
    log_expected = log_scale + jnp.log(jnp.expm1(capped) / _nonzero(shape)) + remainder
    smoothed = top + jnp.minimum(cutoff + jax.nn.softplus(log_expected), 0)
    return in_tail & usable & jnp.isfinite(shape), smoothed, jnp.where(usable, shape, jnp.inf)


def _max_count(max_tail: int, r_eff: Any) -> Any:
    """Returns the most weights whose tail fits in ``max_tail``, or 0 if ``r_eff`` is invalid.

    The result is a Python number if ``r_eff`` is, so that the count can be checked while tracing.
    """
    xp: Any = jnp if isinstance(r_eff, Array) else np
    return xp.where(r_eff > 0, xp.maximum(5.0 * max_tail, r_eff * (max_tail**2 / 9)), 0)[()]


@public("max_tail", sharding=Rows(("log_w",), like=("log_w", None), constants=("r_eff",)))
def psis(
    log_w: Array, *, max_tail: int, r_eff: float | Array = 1.0, comm: CommLike = None
) -> tuple[Array, Array]:
    """Smooths importance weights by Pareto-smoothed importance sampling (PSIS).

    Of the n weights on all ranks, the largest ``min(n / 5, 3 * sqrt(n / r_eff))`` form the tail.
    They are replaced by the quantiles of a generalised Pareto distribution that is fitted to them.
    This is ``psislw`` of ArviZ 0.23.

    Args:
        log_w: This rank's real log weights, of shape (samples,).
        max_tail: A static upper bound on the length of the tail, the same on all ranks. It is
            needed because a traced program does not know n.
        r_eff: The relative efficiency of the samples, ``ess / n``. It must be positive and the same
            on all ranks, and may be traced.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        A pair ``(log_w, k_hat)``: this rank's smoothed log weights, normalised over all ranks, and
        the shape parameter of the fit. Estimates are unreliable if ``k_hat`` is above 0.7. It is
        infinite if the tail has fewer than five weights.

    Raises:
        jax.errors.JaxRuntimeError: On all ranks, if the tail is longer than ``max_tail``, or if
            ``r_eff`` is not positive or differs between ranks.

    Communication:
        Collective: an allreduce that counts the weights, an allgather of each rank's
        ``max_tail + 1`` largest weights, and an allreduce that normalises the result.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> log_w = -jnp.log(jnp.arange(1.0, 100.0, 2) + mpijax.rank()) / 4
        >>> smoothed, k_hat = mpijax.stats.psis(log_w, max_tail=20)
        >>> smoothed.shape, bool(k_hat < 0.7)
        ((50,), True)
    """
    log_w, comm = as_log_weights(log_w), choose(comm)
    max_tail, given = checks.within(max_tail, "max_tail", 1, 2**31), r_eff
    kept, r_eff = max_tail + 1, as_real(r_eff, "r_eff")

    is_number = isinstance(given, int | float)
    max_count = _max_count(max_tail, given if is_number else lax.stop_gradient(r_eff))
    local = BoundedCount.of(len(log_w), max_count)
    count = merge("psis", comm, local, f"max_tail={max_tail}", _ERRORS, agreed=("r_eff", r_eff))
    n = count.astype(log_w.dtype)
    tail_length = jnp.minimum(
        jnp.ceil(jnp.minimum(n / 5, 3 * jnp.sqrt(n / r_eff))).astype(int), max_tail
    )

    # Pad with -inf, so that a rank with few weights can still send `kept` candidates.
    padded = lax.pad(log_w, jnp.array(-jnp.inf, log_w.dtype), [(0, kept, 0)])
    own, own_indices = (part[::-1] for part in lax.top_k(padded, kept))
    candidates, has_nan = allgather((own, jnp.isnan(log_w).any()), comm=comm)
    order = jnp.argsort(candidates.ravel())[-kept:]
    changes, smoothed, k_hat = _smooth_tail(candidates.ravel()[order], tail_length)

    # Write back this rank's smoothed weights. All other entries go to the last padding entry.
    is_own = changes & (order // kept == comm.rank)
    padded = padded.at[jnp.where(is_own, own_indices[order % kept], len(padded) - 1)].set(smoothed)
    result = log_softmax(lax.slice_in_dim(padded, 0, len(log_w)), comm=comm)
    # Among the shards of a shard_map, nothing can raise for a traced `r_eff` that is out of range.
    is_valid = ~has_nan.any() & (count.astype(log_w.dtype) <= max_count)
    return jnp.where(is_valid, result, jnp.nan), jnp.where(is_valid, k_hat, jnp.nan)
