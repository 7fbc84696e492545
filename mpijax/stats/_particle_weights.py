"""Sums the weights of a population over the ranks, and finds the next temperature from the sums."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays.leaves import PyTree, is_key
from .._ops.reduce import CountErrors
from .._primitive.anchors import anchor_of, tie
from .._spmd import loops
from .._spmd.axes import AnyComm
from .._summaries.merging import merge
from .._summaries.records import BoundedCount, Largest, LogSum, LogSumResult
from ._weights import scaled_weights

NO_PARTICLES = "the population has no particles on any rank"
_STEP_ERRORS = CountErrors(
    if_none=NO_PARTICLES,
    if_limit_is_zero="ess_fraction must be above 0 and below 1, and most must not be negative",
)


def batched_with(sources: PyTree, tree: PyTree) -> PyTree:
    """Returns the values of ``tree``, which ``vmap`` now batches if it batches any of ``sources``.

    All ranks must batch the same operands of a collective, but on a rank without particles, JAX
    turns many results into constants (see _primitive/anchors.py).
    """
    arrays = [jax.random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(sources)]
    anchor = anchor_of(lax.stop_gradient(arrays))
    return jax.tree.map(lambda leaf: tie([jnp.asarray(leaf)], anchor)[0], tree)


def count_if(is_valid: Any, rows: int) -> BoundedCount:
    """Summarises the number of particles, so that all ranks raise an error unless ``is_valid``."""
    if isinstance(is_valid, bool):
        return BoundedCount.of(rows, jnp.inf if is_valid else 0)
    return BoundedCount.of(rows, jnp.where(is_valid, jnp.inf, 0))


def without_offset(
    name: str, sources: PyTree, log_w: Array, lost: Array, comm: AnyComm
) -> tuple[Array, Array]:
    """Splits the log weights ``log_w + lost`` into an offset for all ranks and the remainders.

    The offset is the largest log weight, so that one float can hold each remainder that matters.
    ``sources`` is as for ``batched_with``.
    """
    largest = jnp.max(lax.stop_gradient(log_w), initial=-jnp.inf)
    offset = merge(name, comm, batched_with(sources, Largest(largest)))
    offset = jnp.where(jnp.isfinite(offset), offset, 0)
    return offset, (log_w - offset) + lost


class WeightTotals(NamedTuple):
    """The sums of the weights of all ranks and of their squares.

    Attributes:
        shift: The largest log weight. The weights are in units of ``exp(shift)``.
        total: The sum of the weights. It is NaN if a log weight is NaN or ``+inf``.
        squares: The sum of their squares.
    """

    shift: Array
    total: Array
    squares: Array

    @staticmethod
    def summary(log_w: Array) -> LogSum:
        """Summarises this rank's weights. ``unpack`` takes the merged result."""
        shift, w = scaled_weights(log_w)
        sums = jnp.stack([w.sum(), (w * w).sum()])
        # XLA's maximum can lose a NaN, and LogSum would drop the sums beside a shift of -inf.
        shift = jnp.where(jnp.isnan(sums[0]), jnp.nan, shift)
        return LogSum(jnp.stack([shift, 2 * shift]), sums, ())

    @staticmethod
    def unpack(merged: LogSumResult) -> "WeightTotals":
        return WeightTotals(merged.shift[0], *(merged.top + merged.rest))

    @property
    def ess(self) -> Array:
        """Kish's effective sample size, which is zero if all weights are zero."""
        return self.total * (self.total / jnp.where(self.total == 0, 1, self.squares))

    def log_mean(self, count: Array) -> Array:
        """Returns the logarithm of the mean of ``count`` weights."""
        is_zero = self.total == 0
        return jnp.where(
            is_zero, -jnp.inf, self.shift + jnp.log(jnp.where(is_zero, 1, self.total) / count)
        )

    def relative(self, log_w: Array, count: Array) -> Array:
        """Returns this rank's weights, divided by the mean of all ``count`` weights."""
        return jnp.exp(log_w - self.shift) * (count / self.total)


def find_step(
    log_w: Array,
    log_likelihood: Array,
    ess_fraction: Array,
    most: Array,
    is_valid: Any,
    comm: AnyComm,
) -> Array:
    """Implements ``Population.next_step``. ``is_valid`` says whether the options are in range."""
    name, dtype = "Population.next_step", log_w.dtype

    def summary(log_w_after: Array) -> LogSum:
        return batched_with((log_w, log_likelihood), WeightTotals.summary(log_w_after))

    # Any positive step takes all weight from a particle of zero likelihood, so start without those.
    is_finite = jnp.isfinite(log_likelihood)
    log_w, log_likelihood = (
        log_w + jnp.where(is_finite, 0, log_likelihood),
        jnp.where(is_finite, log_likelihood, 0),
    )
    local = summary(log_w), summary(log_w + most * log_likelihood), count_if(is_valid, len(log_w))
    options = "ess_fraction or most", jnp.stack([ess_fraction, most])
    *ends, count = merge(name, comm, local, count_errors=_STEP_ERRORS, agreed=options)
    ess_now, ess_at_most = (WeightTotals.unpack(merged).ess for merged in ends)

    share = ess_fraction * count.astype(dtype)
    target = jnp.where(ess_now > share, share, ess_fraction * ess_now)
    # Aim just below the target, so that rounding cannot decide whether `resample` acts on a
    # threshold that equals `ess_fraction`.
    aim = target * (1 - 64 * jnp.finfo(dtype).eps)

    # Bisect the bit patterns, which have the order of the non-negative floats that they stand for.
    # That finds a step of any magnitude to the last bit, in the same number of calls on all ranks.
    bits = jnp.finfo(dtype).bits

    def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = low + (high - low + 1) // 2
        step = lax.bitcast_convert_type(middle, dtype)
        merged = merge(name, comm, summary(log_w + step * log_likelihood))
        is_enough = WeightTotals.unpack(merged).ess >= aim
        return jnp.where(is_enough, middle, low), jnp.where(is_enough, high, middle)

    high = lax.bitcast_convert_type(abs(most), jnp.dtype(f"int{bits}"))
    _, high = loops.fori_loop(0, bits - 1, halve, (jnp.zeros_like(high), high))
    step = jnp.where(ess_at_most >= aim, most, lax.bitcast_convert_type(high, dtype))
    return jnp.where((ess_now > 0) & is_valid & ~jnp.isnan(most), step, jnp.nan)
