"""Leaves of dtype float0, as in the gradient by an integer. They hold nothing, and pass through."""

import dataclasses
from typing import Any

import jax
import numpy as np

from .leaves import PyTree


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Hidden:
    shape: tuple[int, ...]


def is_float0(leaf: Any) -> bool:
    return getattr(leaf, "dtype", None) == jax.dtypes.float0


def hide(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: Hidden(leaf.shape) if is_float0(leaf) else leaf, tree)


def restore(tree: PyTree) -> PyTree:
    return jax.tree.map(
        lambda node: np.zeros(node.shape, jax.dtypes.float0) if isinstance(node, Hidden) else node,
        tree,
        is_leaf=lambda node: isinstance(node, Hidden),
    )
