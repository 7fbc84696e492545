"""Handles the arguments that all reductions share: the pytree, the axes and the mask."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from .._arrays.leaves import PyTree, as_arrays, is_key
from .._platform import checks
from .._runtime.communicator import CommLike
from .merging import merge
from .records import Axes, Count

Axis: TypeAlias = int | Sequence[int] | None


def per_leaf(extra: PyTree, x: PyTree, argument: str) -> list[Array | None]:
    """Returns the value of an argument such as ``where`` for each leaf of ``x``.

    ``extra`` is None, one array for all leaves, or a pytree with the structure of ``x``.
    """
    structure: Any = jax.tree.structure(x)
    if extra is None:
        return [None] * structure.num_leaves
    extra = as_arrays(extra, argument)
    if isinstance(extra, Array):
        return [extra] * structure.num_leaves
    if jax.tree.structure(extra) != structure:
        raise ValueError(f"mpijax: {argument} must be one array, or a pytree like the samples")
    return jax.tree.leaves(extra)


def broadcast_to(extra: Array, shape: tuple[int, ...], argument: str) -> Array:
    try:
        return jnp.broadcast_to(extra, shape)
    except ValueError:
        raise ValueError(
            f"mpijax: {argument} has shape {extra.shape}, which does not broadcast to the "
            f"samples' shape {shape}"
        ) from None


def as_real(value: Any, argument: str, scalar: bool = True) -> Array:
    """Returns an argument such as ``ddof`` as a real array. The argument may be traced."""
    try:
        array = jnp.asarray(value) if value is not None and not isinstance(value, str) else None
    except (TypeError, ValueError):
        array = None
    if array is None or is_key(array) or jnp.iscomplexobj(array) or (scalar and array.ndim):
        wanted = "one real number" if scalar else "a real number, or an array of them"
        shown = jax.typeof(value) if isinstance(value, Array) else repr(value)
        raise TypeError(f"mpijax: {argument} must be {wanted}, not {shown}")
    return array


def as_array(value: Any, argument: str) -> Array:
    """Converts an argument that must be one array, and cannot be a pytree of arrays."""
    leaves = as_arrays(value, argument)
    try:
        if value is not None:
            return jnp.asarray(leaves)
    except (TypeError, ValueError):
        pass
    raise TypeError(f"mpijax: {argument} must be one array, not of type {type(value).__name__}")


def as_mask(where: Array | None, shape: tuple[int, ...]) -> Array | None:
    """Checks that ``where`` is boolean, and broadcasts it to ``shape``. None stays None."""
    if where is not None and where.dtype != jnp.bool_:
        raise TypeError(f"mpijax: where must be boolean, not {where.dtype}")
    return None if where is None else broadcast_to(where, shape, "where")


@dataclasses.dataclass(frozen=True)
class Samples:
    """One leaf of this rank's data, with the arguments that say how to reduce it.

    Attributes:
        x: The data.
        axes: The axes to reduce, non-negative and in ascending order.
        where: A mask with the shape of ``x``, or None if all entries count.
        keepdims: Whether the result keeps the reduced axes, with length 1.
        weights: The weights of the entries, for a weighted reduction.
    """

    x: Array
    axes: Axes
    where: Array | None
    keepdims: bool = False
    weights: Any = None

    def masked(self, x: Array, fill: Any) -> Array:
        # Keep `x` as the first branch. For an empty input jnp.where returns its first branch, and
        # the result must still depend on `x`.
        return x if self.where is None else jnp.where(self.where, x, fill)

    def flattened(self) -> Array:
        """Returns the data with the reduced axes flattened into the last axis."""
        kept = self.x.ndim - len(self.axes)
        x = jnp.moveaxis(self.x, self.axes, range(kept, self.x.ndim))
        return x.reshape(*x.shape[:kept], math.prod(x.shape[kept:]))

    def count(self) -> Count:
        return Count.of(self.x.shape, self.axes, self.where)

    def shaped(self, result: Array) -> Array:
        """Restores the reduced axes of ``result`` with length 1, if ``keepdims`` is set."""
        return jnp.expand_dims(result, self.axes) if self.keepdims else result


def _axes(axis: Axis, ndim: int) -> Axes:
    if axis is None:
        return tuple(range(ndim))
    several = isinstance(axis, Sequence) and not isinstance(axis, str)
    given: Any = axis if several else (axis,)
    axes = sorted(checks.axis_in(one, "axis", ndim) for one in given)
    if len(set(axes)) != len(axes):
        raise ValueError(f"mpijax: axis={axis} names an axis twice")
    return tuple(axes)


def samples_of(x: PyTree, axis: Axis, where: PyTree = None, keepdims: bool = False) -> PyTree:
    """Checks the arguments of a reduction, and returns ``x`` with a ``Samples`` at each leaf."""
    leaves, structure = jax.tree.flatten(as_arrays(x))
    if any(map(is_key, leaves)):
        raise TypeError("mpijax: x holds random keys, which can be moved but not reduced")
    samples = [
        Samples(leaf, _axes(axis, leaf.ndim), as_mask(mask, leaf.shape), keepdims)
        for leaf, mask in zip(leaves, per_leaf(where, x, "where"), strict=True)
    ]
    return jax.tree.unflatten(structure, samples)


def axis_remark(samples: PyTree) -> str:
    """Describes the reduced axes, in the text that the ranks compare to detect a mismatch.

    Reducing all axes is described as ``axis=None``, so that the arrays may then have a different
    number of dimensions on each rank.
    """
    axes = ["None" if len(s.axes) == s.x.ndim else str(s.axes) for s in jax.tree.leaves(samples)]
    if set(axes) <= {"None"}:
        return ""
    return f"axis={'/'.join(axes if len(set(axes)) > 1 else axes[:1])}"


def summarise(
    name: str,
    comm: CommLike,
    samples: PyTree,
    summary: Callable[[Samples], PyTree],
    finish: Callable[[Samples, Any], Array],
    **options: Any,
) -> PyTree:
    """Reduces each leaf of ``samples`` over all ranks, in one collective.

    ``summary`` summarises a leaf, and ``finish`` computes the leaf's value from the merged result.
    ``options`` are passed to ``merge``.
    """
    options = {"remark": axis_remark(samples), **options}
    merged = merge(name, comm, jax.tree.map(summary, samples), **options)
    return jax.tree.map(lambda s, result: s.shaped(finish(s, result)), samples, merged)
