"""Checks the arguments of the statistics, above all the layout of their axes."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._arrays.leaves import PyTree, as_arrays, is_key, widened
from .._spmd.splits import Rows
from .._summaries.samples import as_array

# A global array of chains is split between the chains, so that each device has whole chains.
CHAINS = Rows(("x", "log_weights"))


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


def _as_real_logs(log_w: Any, argument: str) -> Array:
    log_w = as_array(log_w, argument)
    if jnp.iscomplexobj(log_w):
        raise TypeError(
            f"mpijax: {argument} must be real; multiply the values by the phase instead"
        )
    return widened(log_w)


def as_log_weights(log_w: Any, layouts: str = "(samples,)") -> Array:
    """Returns ``log_w`` as a real floating-point vector. An error says to use ``layouts``."""
    log_w = _as_real_logs(log_w, "log_w")
    if log_w.ndim != 1:
        raise ValueError(f"mpijax: log_w has shape {log_w.shape}, but must be {layouts}")
    return log_w


def as_chain_weights(
    log_w: Any, x: PyTree, argument: str = "log_weights", values: str = "x"
) -> Array:
    """Returns ``log_w`` as real numbers, and checks that it has an entry for each draw of ``x``."""
    if getattr(log_w, "dtype", None) == jnp.bool_:
        raise TypeError(f"mpijax: {argument} is boolean; pass jnp.where(mask, 0, -jnp.inf)")
    log_w = _as_real_logs(log_w, argument)
    for leaf in jax.tree.leaves(x):
        if log_w.ndim != 2 or leaf.shape[:2] != log_w.shape:
            raise ValueError(
                f"mpijax: {argument} has shape {log_w.shape} and {values} has shape {leaf.shape}, "
                "but they must be (chains, draws) and (chains, draws, ...)"
            )
    return log_w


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
    """Appends axes to the weights, so that they broadcast along the leading axes of ``like``."""
    return jnp.expand_dims(weights, range(weights.ndim, like.ndim))


def along_draws(x: Array, like: Array) -> Array:
    """Reshapes a vector to broadcast along axis 1 of ``like``, which is the axis of draws."""
    return jax.lax.expand_dims(x, [0, *range(2, like.ndim)])


def check_method(method: str, known: Collection[str]) -> None:
    if not isinstance(method, str) or method not in known:
        raise ValueError(
            f"mpijax: method={method!r} is unknown; pass one of {', '.join(map(repr, known))}"
        )


def check_no_keys(values: PyTree) -> None:
    """Raises if the ``values`` that are to be averaged include random keys."""
    if any(map(is_key, jax.tree.leaves(values))):
        raise TypeError("mpijax: values holds random keys, which have no mean; leave them out")
