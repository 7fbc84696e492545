"""Treats a pytree of arrays of shape (rows, ...) as one matrix, with its leaves side by side."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays.leaves import PyTree, as_arrays, label, widened
from .._summaries.samples import as_real
from .vectors import leaves_of


class Columns:
    """The columns of a matrix that is given as a pytree, and vectors with an entry for each.

    Attributes:
        rows: This rank's number of rows.
        count: The number of columns.
        dtype: The common dtype of the leaves, which is a float or complex of at least 32 bits.
    """

    def __init__(self, tree: PyTree, argument: str) -> None:
        self._leaves, self._argument = leaves_of(tree, argument), argument
        self._paths, self._structure = jax.tree.flatten_with_path(tree)
        lengths = {leaf.shape[:1] for leaf in self._leaves}
        if len(lengths) > 1 or () in lengths:
            raise ValueError(
                f"mpijax: {argument} has arrays of shapes {[x.shape for x in self._leaves]}, but "
                "all need a first axis of the same length, which counts the rows"
            )
        self.rows = len(self._leaves[0])
        self._widths = [math.prod(leaf.shape[1:]) for leaf in self._leaves]
        self.count = sum(self._widths)
        self.dtype = jnp.result_type(*(jax.eval_shape(widened, leaf) for leaf in self._leaves))

    def blocks(self, dtype: Any) -> list[Array]:
        """Returns each leaf as a matrix of this dtype."""
        pairs = zip(self._leaves, self._widths, strict=True)
        return [leaf.reshape(self.rows, width).astype(dtype) for leaf, width in pairs]

    def describe(self) -> str:
        """Describes the leaves, in text that the ranks compare for a mismatch."""
        return ", ".join(f"{label(path)}{list(jnp.shape(x)[1:])}" for path, x in self._paths)

    def unflatten(self, x: Array) -> PyTree:
        """Converts an array of shape (columns, ...) to a pytree like one row, with those axes."""
        parts = zip(lax.split(x, self._widths), self._leaves, strict=True)
        shaped = [part.reshape(leaf.shape[1:] + x.shape[1:]) for part, leaf in parts]
        return jax.tree.unflatten(self._structure, shaped)

    def flatten(self, tree: PyTree, dtype: Any, error: str) -> Array:
        """Converts a pytree like one row to a vector. A scalar may stand for a whole leaf.

        ``error`` is the beginning of the message for a pytree that does not fit.
        """
        structure: Any
        leaves, structure = jax.tree.flatten(tree)
        shapes = [leaf.shape[1:] for leaf in self._leaves]
        if structure != self._structure or any(
            leaf.shape not in (shape, ()) for leaf, shape in zip(leaves, shapes, strict=True)
        ):
            wanted = jax.tree.unflatten(self._structure, shapes)
            raise ValueError(
                f"mpijax: {error} a pytree like one row of {self._argument}, with the shapes "
                f"{wanted}, not {jax.tree.map(jnp.shape, tree)}"
            )
        pairs = zip(leaves, shapes, strict=True)
        return lax.concatenate([jnp.broadcast_to(*pair).ravel().astype(dtype) for pair in pairs], 0)

    def damping(self, damping: PyTree, dtype: Any) -> Array:
        """Converts the argument ``damping`` to a real scalar, or to an entry for each column."""
        real, leaves = jnp.finfo(dtype).dtype, jax.tree.leaves(damping)
        if not leaves or (leaves[0] is damping and not getattr(damping, "shape", ())):
            return as_real(damping, "damping").astype(real)
        tree = jax.tree.map(lambda x: as_real(x, "damping", False), as_arrays(damping, "damping"))
        return self.flatten(tree, real, "damping must be one real number, or")
