"""Leaves that a call leaves alone, such as the functions in an Equinox model."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from .leaves import PyTree


def is_function(leaf: Any) -> bool:
    """Other callable objects may hold data, which must not stay behind in silence."""
    if isinstance(leaf, functools.partial):
        bound = jax.tree.leaves((leaf.args, leaf.keywords))
        return is_function(leaf.func) and not any(hasattr(value, "shape") for value in bound)
    return callable(leaf) and hasattr(leaf, "__name__")


class StaticLeaves:
    """Takes some leaves out of a tree, and has None in their places in ``rest``."""

    def __init__(self, tree: PyTree, is_static: Callable[[Any], bool]) -> None:
        leaves, self._structure = jax.tree.flatten(tree)
        self._taken = {i: leaf for i, leaf in enumerate(leaves) if is_static(leaf)}
        self._count = len(leaves)
        kept = (None if i in self._taken else leaf for i, leaf in enumerate(leaves))
        self.rest = jax.tree.unflatten(self._structure, kept) if self._taken else tree

    def rejoin(self, rest: PyTree) -> PyTree:
        if not self._taken:
            return rest
        kept = iter(jax.tree.leaves(rest))
        leaves = [self._taken[i] if i in self._taken else next(kept) for i in range(self._count)]
        return jax.tree.unflatten(self._structure, leaves)
