"""The layouts that the statistics expect."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._arrays.leaves import PyTree, as_arrays, widened
from .._summaries.samples import as_array


def as_chains(x: PyTree) -> PyTree:
    x = as_arrays(x)
    for leaf in jax.tree.leaves(x):
        if leaf.ndim < 2 or leaf.shape[1] == 0:
            raise ValueError(
                f"mpijax: x has shape {leaf.shape}, but must be (chains, draws, ...) with at least "
                "one draw. For one chain pass x[None]; for a rank without samples, no chains."
            )
    return x


def as_draws(x: PyTree) -> tuple[PyTree, tuple[int, int]]:
    """Leaves that describe the same draws, and the numbers of chains and draws."""
    x = jax.tree.map(widened, as_arrays(x))
    layouts = {leaf.shape[:2] for leaf in jax.tree.leaves(x)}
    if len(layouts) != 1 or len(layout := min(layouts)) != 2:
        raise ValueError(
            "mpijax: x needs arrays of shape (chains, draws, ...) with the same chains and draws, "
            f"but they begin with {sorted(layouts)}. Pass one draw as x[:, None]."
        )
    return x, layout


def as_log_weights(log_w: Any) -> Array:
    log_w = as_array(log_w, "log_w")
    if log_w.ndim != 1:
        raise ValueError(f"mpijax: log_w has shape {log_w.shape}, but must be (samples,)")
    if jnp.iscomplexobj(log_w):
        raise TypeError("mpijax: log_w must be real; move a phase into the values")
    return widened(log_w)


def as_rows(tree: PyTree, rows: int, argument: str) -> PyTree:
    tree = as_arrays(tree, argument)
    for leaf in jax.tree.leaves(tree):
        if leaf.shape[:1] != (rows,):
            raise ValueError(
                f"mpijax: {argument} has shape {leaf.shape}, but must be (samples, ...) with one "
                f"row for each of the {rows} weights"
            )
    return tree


def per_row(weights: Array, like: Array) -> Array:
    return jnp.expand_dims(weights, range(1, like.ndim))


def check_method(method: str, known: Collection[str]) -> None:
    if not isinstance(method, str) or method not in known:
        raise ValueError(
            f"mpijax: method={method!r} is unknown; pass one of {', '.join(map(repr, known))}"
        )
