"""Sets aside the leaves that a call returns unchanged, such as an Equinox model's functions."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from .leaves import PyTree


def is_function(leaf: Any) -> bool:
    """Returns whether ``leaf`` is a named function, or a ``partial`` of one that binds no array.

    Other callable objects do not count. They may hold data, and the user would not notice that the
    data had been left out of the call.
    """
    if isinstance(leaf, functools.partial):
        bound = jax.tree.leaves((leaf.args, leaf.keywords))
        return is_function(leaf.func) and not any(hasattr(value, "shape") for value in bound)
    return callable(leaf) and hasattr(leaf, "__name__")


class StaticLeaves:
    """Removes the leaves for which ``is_static`` is true from a pytree, and puts them back later.

    Attributes:
        rest: The pytree with None in place of each static leaf.
    """

    def __init__(self, tree: PyTree, is_static: Callable[[Any], bool]) -> None:
        leaves, self._structure = jax.tree.flatten(tree)
        self._taken = {i: leaf for i, leaf in enumerate(leaves) if is_static(leaf)}
        self._count = len(leaves)
        kept = (None if i in self._taken else leaf for i, leaf in enumerate(leaves))
        self.rest = jax.tree.unflatten(self._structure, kept) if self._taken else tree

    def rejoin(self, rest: PyTree) -> PyTree:
        """Puts the static leaves into ``rest``, a result with the structure of ``self.rest``."""
        if not self._taken:
            return rest
        kept = iter(jax.tree.leaves(rest))
        leaves = [self._taken[i] if i in self._taken else next(kept) for i in range(self._count)]
        return jax.tree.unflatten(self._structure, leaves)
