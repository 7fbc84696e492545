"""Lets leaves of dtype float0 pass through a call unchanged.

JAX uses float0 for the gradient with respect to an integer. Such a leaf holds no data, so there is
nothing to communicate.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from .leaves import PyTree


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Float0Leaf:
    """Replaces a float0 leaf. It is a pytree node without leaves, so operations ignore it."""

    shape: tuple[int, ...]


def is_float0(leaf: Any) -> bool:
    return getattr(leaf, "dtype", None) == jax.dtypes.float0


def hide(tree: PyTree) -> PyTree:
    """Replaces each float0 leaf with a static node that records the leaf's shape."""
    return jax.tree.map(lambda leaf: _Float0Leaf(leaf.shape) if is_float0(leaf) else leaf, tree)


def restore(tree: PyTree) -> PyTree:
    """Undoes ``hide``."""
    return jax.tree.map(
        lambda node: (
            np.zeros(node.shape, jax.dtypes.float0) if isinstance(node, _Float0Leaf) else node
        ),
        tree,
        is_leaf=lambda node: isinstance(node, _Float0Leaf),
    )
