"""Error bars for functions of means."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import Array

from .._arrays.leaves import PyTree, as_arrays, is_inexact
from .._primitive.eager import collective
from .._primitive.modes import strict_modes_off
from ..comm import CommLike
from ..reductions import mean
from . import _printing
from ._layout import as_chains, as_draws
from .chains import chain_stats


class DerivedStats(NamedTuple):
    """The result of ``derived``. The last three describe the function's linearised samples."""

    mean: Array
    error_of_mean: Array
    tau: Array
    ess: Array
    r_hat: Array

    def __repr__(self) -> str:
        if not _printing.printable(*self):
            return _printing.by_field(self)
        return _printing.each_entry(_printing.with_error, self.mean, self.error_of_mean)


@collective
def derived(
    f: Callable[[PyTree], PyTree], x: PyTree, *, max_lag: int | None = None, comm: CommLike = None
) -> PyTree:
    """``f`` of the means of ``x``, whose leaves are (chains, draws, ...), with its error.

    ``f`` gets one argument, a pytree like ``x``, must work under ``jax.jvp``, and must not
    communicate. The error is by the delta method, and counts autocorrelation and the correlations
    between the leaves. Gives a ``DerivedStats`` at each leaf of ``f``'s result, in two collectives.
    """
    if not callable(f):
        raise TypeError(f"mpijax: f must be a function of the means, not {type(f).__name__}")
    with strict_modes_off():
        x, _ = as_draws(as_chains(x))
    means = mean(x, (0, 1), comm=comm)
    value, slope = jax.linearize(lambda means: as_arrays(f(means), "f's result"), means)
    if not all(map(is_inexact, jax.tree.leaves(value))):
        raise TypeError("mpijax: f must give floating-point numbers, since it is differentiated")
    with strict_modes_off():
        linearised = jax.vmap(jax.vmap(slope))(jax.tree.map(lambda a, b: a - b, x, means))
    return jax.tree.map(
        lambda y, s: DerivedStats(y, s.error_of_mean, s.tau, s.ess, s.r_hat),
        value,
        chain_stats(linearised, max_lag=max_lag, comm=comm),
    )
