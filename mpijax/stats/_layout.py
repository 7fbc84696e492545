"""Checks the arguments of the statistics, above all the layout of their axes."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._arrays.leaves import PyTree, as_arrays, widened
from .._spmd.splits import Rows
from .._summaries.samples import as_array

# A global array of chains is split between the chains, so that each device has whole chains.
CHAINS = Rows(("x",))


def as_chains(x: PyTree) -> PyTree:
    """Returns ``x`` as arrays, and checks that each has the shape (chains, draws, ...)."""
    x = as_arrays(x)
    for leaf in jax.tree.leaves(x):
        if leaf.ndim < 2 or leaf.shape[1] == 0:
            raise ValueError(
                f"mpijax: x has shape {leaf.shape}, but must be (chains, draws, ...) with at least "
                "one draw. Pass a single chain as x[None], and x[:0] on a rank without samples."
            )
    return x


def as_draws(x: PyTree) -> tuple[PyTree, tuple[int, int]]:
    """Checks that all leaves have the same numbers of chains and draws, which may be zero.

    Returns the leaves as floating-point arrays, and the pair (chains, draws).
    """
    x = jax.tree.map(widened, as_arrays(x))
    layouts = {leaf.shape[:2] for leaf in jax.tree.leaves(x)}
    if len(layouts) != 1 or len(layout := min(layouts)) != 2:
        raise ValueError(
            "mpijax: x needs arrays of shape (chains, draws, ...) with the same chains and draws, "
            f"but their shapes begin with {sorted(layouts)}. Pass a single draw as x[:, None]."
        )
    return x, layout


def as_log_weights(log_w: Any) -> Array:
    """Returns ``log_w`` as a real floating-point vector."""
    log_w = as_array(log_w, "log_w")
    if log_w.ndim != 1:
        raise ValueError(f"mpijax: log_w has shape {log_w.shape}, but must be (samples,)")
    if jnp.iscomplexobj(log_w):
        raise TypeError("mpijax: log_w must be real; multiply the values by the phase instead")
    return widened(log_w)


def as_rows(tree: PyTree, rows: int, argument: str) -> PyTree:
    """Returns ``tree`` as arrays, and checks that each has ``rows`` rows."""
    tree = as_arrays(tree, argument)
    for leaf in jax.tree.leaves(tree):
        if leaf.shape[:1] != (rows,):
            raise ValueError(
                f"mpijax: {argument} has shape {leaf.shape}, but must be (samples, ...) with one "
                f"row for each of the {rows} weights"
            )
    return tree


def per_row(weights: Array, like: Array) -> Array:
    """Appends axes to a vector of weights, so that it broadcasts along the rows of ``like``."""
    return jnp.expand_dims(weights, range(1, like.ndim))


def check_method(method: str, known: Collection[str]) -> None:
    if not isinstance(method, str) or method not in known:
        raise ValueError(
            f"mpijax: method={method!r} is unknown; pass one of {', '.join(map(repr, known))}"
        )
