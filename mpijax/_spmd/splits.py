"""Chooses how a ``shard_map`` splits global arrays, and defines the rules of rows and vectors.

Any choice gives the right result, because XLA moves an array to the requested split. A choice that
matches the array's sharding saves that move.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec, get_abstract_mesh

from .axes import AxisComm
from .global_arrays import UNKNOWN, Call, ShardingRule, axes_in


def _shards(names: Sequence[Any]) -> int:
    return math.prod(get_abstract_mesh().shape[name] for name in names)


class Split(NamedTuple):
    """For each axis of an array, the mesh axes that split it."""

    names: tuple[tuple[Any, ...], ...]

    @staticmethod
    def of(shape: Sequence[int], spec: PartitionSpec, reduced: Sequence[int]) -> "Split":
        """Returns the array's own split as far as ``spec`` shows it, and guesses the rest.

        The guess is the first axis if that axis is ``reduced``, and otherwise the longest axis,
        among the axes that a mesh axis divides. If there is no such axis, the split is uneven, and
        the array must be padded.
        """
        names = [axes_in(entry) for entry in spec]
        if not any(entry is UNKNOWN for entry in spec):
            return Split(tuple(names))
        mesh_axes = get_abstract_mesh().axis_names
        order = sorted(range(len(shape)), key=lambda i: (i != 0 or i not in reduced, -shape[i]))
        for name in [name for name in mesh_axes if name not in sum(names, ())]:
            for i in [i for i in order if shape[i] % _shards((*names[i], name)) == 0][:1]:
                names[i] += (name,)
        if reduced and not any(names):
            names[max(reduced, key=shape.__getitem__)] = mesh_axes
        return Split(tuple(names))

    def along(self, axes: Sequence[int]) -> AxisComm:
        """Returns the mesh axes that split these axes of the array."""
        return AxisComm(name for axis in axes for name in self.names[axis])

    def moved_to_first(self, axes: Sequence[int]) -> "Split":
        """Returns the split in which the first of ``axes`` takes over the others' mesh axes."""
        names = [() if i in axes else each for i, each in enumerate(self.names)]
        for first in axes[:1]:
            names[first] = tuple(self.along(axes))
        return Split(tuple(names))

    @property
    def spec(self) -> PartitionSpec:
        return PartitionSpec(*(names or None for names in self.names))

    def padded(self, x: Array, mode: str = "constant") -> Array:
        """Pads ``x`` at the end of each axis, to a length that the mesh axes divide."""
        widths = [(0, -n % _shards(names)) for n, names in zip(x.shape, self.names, strict=False)]
        widths += [(0, 0)] * (x.ndim - len(widths))
        return jnp.pad(x, widths, mode) if any(map(any, widths)) else x

    def is_even(self, shape: Sequence[int]) -> bool:
        return all(n % _shards(names) == 0 for n, names in zip(shape, self.names, strict=False))


@dataclasses.dataclass(frozen=True)
class Rows(ShardingRule):
    """The rule of a function whose ranks each hold some rows of the samples.

    Every device repeats the work along the mesh axes that do not divide the number of rows.

    Attributes:
        samples: The arguments whose first axis runs over the samples.
        mask: The argument, among ``samples``, in which a zero makes the function ignore a row. With
            a mask, the rows are padded, so that all mesh axes can split them.
        check_vma: The option of ``shard_map``. A function that calls the user's code turns it off,
            because that code was not written for a ``shard_map``.
    """

    samples: tuple[str, ...]
    mask: str | None = None
    check_vma: bool = True

    def apply(self, call: Call) -> Any:
        samples = {name: call.arguments.get(name) for name in self.samples}
        lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(samples)}
        if not lengths or () in lengths:
            return super().apply(call)
        # Keep the mesh axes that already split the rows in their order, so that no row has to move.
        first = jax.tree.leaves([call.specs.get(name) for name in self.samples])[0]
        names = tuple(dict.fromkeys([*axes_in(first[0]), *get_abstract_mesh().axis_names]))
        split = Split((names,))
        if self.mask and len(lengths) == 1 and not split.is_even(*lengths):
            if samples[self.mask] is None:
                samples[self.mask] = jnp.ones(min(lengths), bool)
            samples = jax.tree.map(split.padded, samples)
        else:
            split = Split(((),))
            for name in names:
                wider = Split(((*split.names[0], name),))
                split = wider if all(map(wider.is_even, lengths)) else split
        return jax.shard_map(
            lambda shards: call.run(split.along([0]), shards),
            in_specs=(split.spec,),
            out_specs=self.result_specs(dict.fromkeys(self.samples, split.spec)),
            check_vma=self.check_vma,
        )(
            {
                name: value
                for name, value in samples.items()
                if name in call.arguments or value is not None
            }
        )


@dataclasses.dataclass(frozen=True)
class Vectors(ShardingRule):
    """The rule of a function of whole vectors, to which entries of zero contribute nothing.

    Attributes:
        vectors: The arguments that are vectors. They have the same structure and shapes.
    """

    vectors: tuple[str, ...]

    def apply(self, call: Call) -> Any:
        vectors = [call.arguments[name] for name in self.vectors]
        if any(jax.tree.map(jnp.shape, v) != jax.tree.map(jnp.shape, vectors[0]) for v in vectors):
            return super().apply(call)
        pairs = zip(*map(jax.tree.leaves, (vectors[0], call.specs[self.vectors[0]])), strict=True)
        splits = [Split.of(leaf.shape, spec, range(leaf.ndim)) for leaf, spec in pairs]
        everyone = AxisComm(get_abstract_mesh().axis_names)

        def counted_once(leaf: Array, split: Split) -> Array:
            """Zeroes all copies of the leaf but the first, along mesh axes that do not split it."""
            copies = AxisComm(
                name for name in everyone if name not in split.along(range(leaf.ndim))
            )
            return jnp.where(copies.rank == 0, leaf, jnp.zeros_like(leaf)) if copies else leaf

        def run(*shards: list[Array]) -> Any:
            parts = [list(map(counted_once, leaves, splits)) for leaves in shards]
            return call.run(everyone, dict(zip(self.vectors, parts, strict=True)))

        in_specs = ([split.spec for split in splits],) * len(vectors)
        padded = [list(map(Split.padded, splits, jax.tree.leaves(v))) for v in vectors]
        return jax.shard_map(run, in_specs=in_specs, out_specs=PartitionSpec())(*padded)
