"""Follows the families of a population, from which the errors of sequential Monte Carlo come.

A family is the set of particles that descend from one particle of the first generation, their
ancestor. Resampling keeps the global order of the particles, so the members of a family are
neighbours in that order. Only the first and the last family of a rank can reach into other ranks.

Different families are nearly independent, so the variance of an estimate is the sum of the squares
of the families' contributions to its error. A family contributes to the error of log Z the share of
the total weight that it has gained by reweighting. What it has gained by resampling is left out,
because that only moves weight between families and does not change the estimate.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays.compensated import add_compensated, two_sum
from .._arrays.leaves import PyTree
from .._ops.reduce import CountErrors
from .._spmd.axes import AnyComm, sum_before
from .._summaries.merging import merge
from ..collectives import allgather
from ._layout import per_row
from ._particle_weights import NO_PARTICLES, WeightTotals, batched_with, count_if, without_offset
from .resampling import draw_offspring, send_offspring

_ERRORS = CountErrors(
    if_none=NO_PARTICLES,
    if_limit_is_zero="threshold is a share of the particles, and must be between 0 and 1",
)


def family_sums(ancestors: Array, x: PyTree, comm: AnyComm) -> tuple[PyTree, Array]:
    """Sums the rows of ``x`` within each family, over all ranks, in one allgather.

    Returns for each of this rank's particles the sums of its family, and whether the particle is
    the first member of that family on any rank.
    """
    # On a rank without particles, `first` and `last` equal no ancestor.
    first = jnp.min(ancestors, initial=jnp.iinfo(ancestors.dtype).max)
    last = jnp.max(ancestors, initial=-1)
    in_first, in_last = ancestors == first, ancestors == last

    def only(rows: Array, leaf: Array) -> Array:
        return jnp.where(per_row(rows, leaf), leaf, 0)

    heads, tails = (
        jax.tree.map(lambda leaf, rows=rows: only(rows, leaf).sum(0), x)
        for rows in (in_first, in_last)
    )
    edges = batched_with((ancestors, x), (first, last, heads, tails))
    firsts, lasts, heads, tails = allgather(edges, comm=comm)
    if not len(ancestors):
        return x, in_first

    ranks = jnp.arange(comm.size)
    earlier, later = (ranks < comm.rank) & (lasts == first), (ranks > comm.rank) & (firsts == last)
    starts = jnp.diff(ancestors, prepend=-1) != 0
    family = jnp.cumsum(starts) - 1

    def sums(leaf: Array, heads: Array, tails: Array) -> Array:
        local = jax.ops.segment_sum(leaf, family, len(leaf), indices_are_sorted=True)[family]
        before, after = only(earlier, tails).sum(0)[None], only(later, heads).sum(0)[None]
        return local + only(in_first, before) + only(in_last, after)

    return jax.tree.map(sums, x, heads, tails), starts & ~(in_first & earlier.any())


class History(NamedTuple):
    """What the weights held before resampling reset them. Each field has a row for each particle.

    Attributes:
        log_z: The sum of the logarithms of the mean weights. All rows are equal.
        gains: What the particle's family has gained by reweighting, in units of the mean weight.
            Offspring inherit it.
        squares: Terms that add up to the sum of the squared gains of all families. They stay in
            their rows when the particles are resampled, so that extinct families still count.
    """

    log_z: Array
    gains: Array
    squares: Array

    def extended(self, gains: Array, is_first: Array) -> "History":
        """Adds the gains of the present weights, given their ``family_sums``."""
        growth = jnp.where(is_first, gains * (2 * self.gains + gains), 0)
        return self._replace(gains=self.gains + gains, squares=self.squares + growth)


class Generation(NamedTuple):
    """The arrays of a ``Population``. Each has a row for each of this rank's particles.

    The log weights are ``log_w + lost``, where ``lost`` is the rounding error of ``log_w``. Without
    that error, a constant in the log likelihood would pile up and round away later increments.
    """

    particles: PyTree
    log_w: Array
    lost: Array
    ancestors: Array
    history: History


def next_generation(
    key: Array, old: Generation, threshold: Array, is_valid: Any, method: str, comm: AnyComm
) -> Generation:
    """Implements ``Population.resample``. ``is_valid`` says whether ``threshold`` is in range."""
    name, sources, rows = "Population.resample", (key, old, threshold), len(old.log_w)
    offset, log_w = without_offset(name, old, lax.stop_gradient(old.log_w), old.lost, comm)
    local = batched_with(old, WeightTotals.summary(log_w)), count_if(is_valid, rows)
    merged, count = merge(name, comm, local, f"method={method}", _ERRORS, ("threshold", threshold))
    weights, total_rows = WeightTotals.unpack(merged), count.astype(log_w.dtype)
    # Invalid weights are not resampled, so that `stats` can report them.
    is_due = (weights.total > 0) & (weights.ess < threshold * total_rows)
    w = batched_with(sources, jnp.where(is_due, weights.relative(log_w, total_rows), 1))

    # Without resampling, all of `w` is 1, so that no family gains and the history stays as it is.
    history = old.history.extended(*family_sums(old.ancestors, w - 1, comm))
    # The rounding error of log Z stays in the new weights, which pass it on to the next sum.
    log_z, error = two_sum(history.log_z, jnp.where(is_due, offset, 0))
    log_z, error = add_compensated(log_z, error, jnp.where(is_due, weights.log_mean(total_rows), 0))
    lost = jnp.where(is_due, error, old.lost)

    keys, totals, sizes = allgather((key, w.sum(), rows), comm=comm)
    start, ends = draw_offspring(keys[0], w, totals, count.as_integer(), method, comm)
    # Without resampling, each particle is its own only offspring. A branch would be no use under
    # vmap, where only some populations may be due.
    own_start = sum_before(sizes, comm)
    start = jnp.where(is_due, start, own_start)
    ends = jnp.where(is_due, ends, own_start + jnp.arange(1, rows + 1))
    inherited = old.particles, old.log_w, old.ancestors, history.gains
    particles, log_w, ancestors, gains = send_offspring(
        inherited, start, ends, jnp.cumsum(sizes), comm
    )

    # The new log weights are zero, but keep the derivatives of their parents' log weights. Those
    # account for how the weights change the odds of each parent, in the gradient of an estimate.
    log_w -= jnp.where(is_due, lax.stop_gradient(log_w), 0)
    # Among the shards of a shard_map, nothing can raise for a traced threshold.
    log_w += jnp.where(is_valid, 0, jnp.nan)
    records = log_w, lost, ancestors, history._replace(log_z=log_z, gains=gains)
    return Generation(particles, *batched_with(sources, records))
