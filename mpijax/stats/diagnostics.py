"""Convergence diagnostics for Markov chains of shape (chains, draws, ...), as in ArviZ 0.23.

The rank-based methods replace the draws by normal scores or by indicators of a quantile, and then
compute the ordinary split R-hat or effective sample size (ESS) of those series. In "rank-based" and
"rank-normalised", a rank is a sample's position in sorted order.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays.leaves import PyTree, widened
from .._primitive.eager import public
from .._spmd.axes import AnyComm, choose
from .._summaries.merging import merge
from ..comm import CommLike
from ._layout import CHAINS, as_chains, check_method
from ._mixing import MIN_DRAWS, Mixing, split_chains, summary_of_scores
from .chains import unweighted_stats
from .quantiles import SampleCount, interpolate, normal_scores, select

# A transform takes the real chains of one observable, a function that counts samples over all
# ranks, and the communicator. It returns one or more series of split chains, and the diagnostic
# reports the worst series. The series are stacked, so that they share their compiled code and their
# collectives.
Transform = Callable[[Array, Callable[[Array], SampleCount], AnyComm], Array]


def _quantile_bracket(
    x: Array, count: Array, twentieths: Array, comm: AnyComm
) -> tuple[Array, ...]:
    """Finds the two samples on either side of the quantile at the level ``twentieths / 20``.

    Returns both samples, and the fraction of the way from the lower to the upper sample at which
    the quantile lies. The positions are computed in integers, because rounding a float32 level
    could miss a sample that lies exactly at the quantile.
    """
    whole, rest = (count - 1) // 20, (count - 1) % 20 * twentieths
    lower = whole * twentieths + rest // 20
    low, high = select(x.ravel(), jnp.stack([lower, lower + 1]), comm)
    return low, high, (rest % 20).astype(x.dtype) / 20


def _folded(split: Array, counted: SampleCount, comm: AnyComm) -> tuple[Array, Array]:
    """Returns values that sort as the distances from the median do, and whether any is NaN."""
    low, high, fraction = _quantile_bracket(split, counted.samples, jnp.asarray(10), comm)
    has_nan = counted.has_nan | jnp.isinf(low) | jnp.isinf(high)
    if split.dtype == jnp.float64:  # Round as ArviZ does, so that the same distances tie.
        return abs(split - interpolate(low, high, fraction)), has_nan
    # Measure the distance from the nearer of the two middle samples. Split chains have an even
    # number of samples, so these two are equally far from the median, and rounding the median would
    # break their tie.
    return lax.max(split - high, low - split), has_nan


def _normal_score_series(plain: bool, folded: bool) -> Transform:
    """Returns the transform to normal scores of the plain draws, the folded draws, or both."""

    def scores(x: Array, count: Callable[[Array], SampleCount], comm: AnyComm) -> Array:
        split = split_chains(x)
        counted = count(split)
        series = [(split, counted.has_nan)] if plain else []
        series += [_folded(split, counted, comm)] if folded else []
        each = jax.vmap(
            lambda y, has_nan: normal_scores(y, counted._replace(has_nan=has_nan), comm)
        )
        return each(*map(jnp.stack, zip(*series, strict=True)))

    return scores


def _quantile_indicators(*twentieths: int) -> Transform:
    """Returns the transform to indicators of the quantiles at the levels ``twentieths / 20``."""

    def indicators(x: Array, count: Callable[[Array], SampleCount], comm: AnyComm) -> Array:
        counted, levels = count(x), jnp.asarray(twentieths)[:, None, None]
        low, high, fraction = _quantile_bracket(x, counted.samples, levels, comm)
        # No draw lies between `low` and `high`, so `low` serves as the quantile. Next to an
        # infinite draw, interpolate as ArviZ does. The result may then be NaN, in which case no
        # draw counts as below the quantile.
        threshold = jnp.where(
            jnp.isinf(low) | jnp.isinf(high), (1 - fraction) * low + fraction * high, low
        )
        below = split_chains(x) <= threshold
        return jnp.where(~counted.has_nan, below.astype(x.dtype), jnp.nan)

    return indicators


_R_HAT: dict[str, Transform] = {
    "rank": _normal_score_series(plain=True, folded=True),
    "z_scale": _normal_score_series(plain=True, folded=False),
    "folded": _normal_score_series(plain=False, folded=True),
}
_ESS: dict[str, Transform] = {
    "bulk": _R_HAT["z_scale"],
    "tail": _quantile_indicators(1, 19),
    "median": _quantile_indicators(10),
    "folded": _R_HAT["folded"],
}


def _rank_diagnostic(name: str, method: str, x: Array, comm: AnyComm) -> Array:
    """Computes "rhat" or "ess" of one leaf by a rank-based method.

    Returns the largest R-hat or the smallest ESS among the method's series, and among the real and
    imaginary parts.
    """
    x = lax.stop_gradient(widened(x))
    chains, draws, *shape = x.shape
    if draws < MIN_DRAWS:
        raise ValueError(f"mpijax: x has {draws} draws, but {name} needs at least {MIN_DRAWS}")
    series, max_lag = (_R_HAT[method], 0) if name == "rhat" else (_ESS[method], None)
    count = functools.partial(
        SampleCount.of, name, comm=comm, remark=f"method={method}, draws={draws}"
    )

    def of_series(split: Array) -> Array:
        mixing = Mixing.of_scores(merge(name, comm, summary_of_scores(split, max_lag)))
        if name == "ess":
            return mixing.ess(draws // 2)
        # A constant series, such as the folded draws of balanced spins, says nothing about mixing.
        # Give it the value 0, so that the R-hat of any other series is larger.
        return jnp.where(mixing.pooled_variance() == 0, 0, mixing.r_hat(draws // 2))

    parts = jnp.stack([x.real, x.imag] if jnp.iscomplexobj(x) else [x])
    rows = jnp.moveaxis(parts, (1, 2), (-2, -1))
    rows = rows.reshape(math.prod(rows.shape[:-2]), chains, draws)
    values = jax.vmap(lambda row: jax.vmap(of_series)(series(row, count, comm)))(rows)
    values = values.reshape(len(parts), *shape, values.shape[-1])
    if name == "ess":
        return values.min((0, -1))
    worst = values.max((0, -1))
    return jnp.where(worst == 0, 1, worst)


def _chain_stats_field(name: str, method: str, field: str, x: PyTree, comm: CommLike) -> PyTree:
    """Returns one field of ``chain_stats`` for each leaf. R-hat needs no lag but zero."""
    stats = unweighted_stats(name, f"method={method}, ", x, 0 if name == "rhat" else None, comm)
    return jax.tree.map(lambda _, each: getattr(each, field), x, stats)


@public("method", sharding=CHAINS)
def rhat(x: PyTree, method: str = "rank", *, comm: CommLike = None) -> PyTree:
    """Computes R-hat, the potential scale reduction factor of split Markov chains.

    R-hat is near 1 once the chains have mixed. This is ``rhat`` of ArviZ 0.23. For complex samples,
    the rank-based methods report the worse of the real and the imaginary part. Only ``"split"`` has
    a derivative.

    Args:
        x: This rank's draws: an array of shape (chains, draws, ...), or a pytree of such arrays.
            Ranks may have different numbers of chains, but the same number of draws.
        method: ``"z_scale"`` rank-normalises the draws. ``"folded"`` rank-normalises their
            distances from the median. ``"rank"`` returns the larger of those two results.
            ``"split"`` uses the draws as they are.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        An array of shape (...) for each leaf of ``x``. All ranks get the same result.

    Raises:
        ValueError: If the method is unknown, or if a rank-based method gets fewer than four draws.

    Communication:
        Collective. ``"split"`` takes one allreduce. For each leaf, the other methods take a few
        allreduces, and one allgather for each block of 256 to 16,384 samples. Finding the median
        for ``"folded"`` and ``"rank"`` adds one small allreduce for each bit of the dtype.

    Examples:
        On two ranks whose chains have not mixed, as rank 0 sees it:

        >>> x = jnp.array([[0.0, 2.0] * 4]) + 10 * mpijax.rank()
        >>> round(float(mpijax.stats.rhat(x, "split")), 2)
        5.07
    """
    check_method(method, [*_R_HAT, "split"])
    if method == "split":
        return _chain_stats_field("rhat", method, "r_hat", x, comm)
    return jax.tree.map(
        lambda leaf: _rank_diagnostic("rhat", method, leaf, choose(comm)), as_chains(x)
    )


@public("method", sharding=CHAINS)
def ess(x: PyTree, method: str = "bulk", *, comm: CommLike = None) -> PyTree:
    """Computes the effective sample size of Markov chains.

    This is ``ess`` of ArviZ 0.23, except that ``"mean"`` is the ``ess`` of ``chain_stats``, which
    differs from ArviZ's for short chains. For complex samples, the rank-based methods report the
    worse of the real and the imaginary part. Only ``"mean"`` has a derivative.

    Args:
        x: This rank's draws: an array of shape (chains, draws, ...), or a pytree of such arrays.
            Ranks may have different numbers of chains, but the same number of draws.
        method: ``"bulk"`` rank-normalises the draws. ``"folded"`` rank-normalises their distances
            from the median. ``"tail"`` returns the smaller of the effective sample sizes of the 5 %
            and the 95 % quantile, and ``"median"`` that of the median. ``"mean"`` uses the draws as
            they are.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        An array of shape (...) for each leaf of ``x``. All ranks get the same result.

    Raises:
        ValueError: If the method is unknown, or if a method other than ``"mean"`` gets fewer than
            four draws.

    Communication:
        Collective. ``"mean"`` takes one allreduce, and the other methods take a few for each leaf.
        ``"bulk"`` and ``"folded"`` add one allgather for each block of 256 to 16,384 samples.
        ``"tail"``, ``"median"`` and ``"folded"`` add one small allreduce for each bit of the dtype.

    Examples:
        On two ranks, as rank 0 sees it. The 200 draws drift slowly, so they are worth few samples:

        >>> x = jnp.arange(100.0)[None]
        >>> bool(mpijax.stats.ess(x, "mean") < 10)
        True
    """
    check_method(method, [*_ESS, "mean"])
    if method == "mean":
        return _chain_stats_field("ess", method, "ess", x, comm)
    return jax.tree.map(
        lambda leaf: _rank_diagnostic("ess", method, leaf, choose(comm)), as_chains(x)
    )
