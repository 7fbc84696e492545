"""Defines how the reductions split global arrays, which may be sharded along any of their axes."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from .._arrays.leaves import PyTree
from .._spmd.axes import AxisComm
from .._spmd.global_arrays import UNKNOWN, Arguments, Call, ShardingRule
from .._spmd.splits import Split
from .samples import Samples, samples_of


def _plain_samples(x: PyTree, arguments: Arguments) -> PyTree:
    return samples_of(x, arguments.get("axis"), arguments.get("where"))


@dataclasses.dataclass(frozen=True)
class Entries(ShardingRule):
    """The rule of a reduction over some axes of each leaf.

    The mesh axes that split the reduced axes form the communicator. Along the other mesh axes, the
    devices compute different entries of the result.

    Attributes:
        data: The name of the argument to reduce.
        weights: The name of the argument that ``Samples.weights`` stands for, if there is one.
        samples_of: Checks the data and all the arguments, and returns a ``Samples`` for each leaf.
        mask: The argument in which a zero makes the function ignore an entry, so that the arrays
            can be padded. Without a mask, the padding repeats the last entries.
        is_ordered: Whether the ranks' entries must follow each other in row-major order.
        leading: The name of an argument whose axes come before the kept axes in the result.
    """

    data: str = "x"
    weights: str | None = None
    samples_of: Callable[[PyTree, Arguments], PyTree] = _plain_samples
    mask: str | None = "where"
    is_ordered: bool = False
    leading: str | None = None

    def _split(self, s: Samples, spec: PartitionSpec) -> Split:
        if len(spec) != s.x.ndim:  # The leaf has been broadcast against another argument.
            spec = PartitionSpec(*[UNKNOWN] * s.x.ndim)
        split = Split.of(s.x.shape, spec, s.axes)
        return split.moved_to_first(s.axes) if self.is_ordered else split

    def _arrays(self, s: Samples, split: Split) -> dict[str, Array]:
        """Returns the arguments of one leaf by name, all with the same padded shape."""
        given = {self.data: s.x, "where": s.where, self.weights: s.weights}
        if self.mask and given[self.mask] is None and not split.is_even(s.x.shape):
            given[self.mask] = True
        return {
            name: split.padded(jnp.broadcast_to(x, s.x.shape), "constant" if self.mask else "edge")
            for name, x in given.items()
            if name and x is not None
        }

    def _result_spec(self, s: Samples, split: Split, call: Call) -> PartitionSpec:
        if self.like:
            return split.spec
        kept = [() if i in s.axes else names for i, names in enumerate(split.names)]
        if not call.static.get("keepdims"):
            kept = [names for i, names in enumerate(kept) if i not in s.axes]
        leading = [()] * (jnp.ndim(call.arguments[self.leading]) if self.leading else 0)
        return Split((*leading, *kept)).spec if any(kept) else PartitionSpec()

    def apply(self, call: Call) -> Any:
        samples = self.samples_of(call.arguments[self.data], call.static | call.arguments)
        leaves, structure = jax.tree.flatten(samples)
        if not leaves:
            return super().apply(call)
        # Leaves that need the same communicator and the same arguments share their collectives.
        groups: dict[Any, dict[int, Any]] = collections.defaultdict(dict)
        for i, (s, spec) in enumerate(
            zip(leaves, jax.tree.leaves(call.specs[self.data]), strict=True)
        ):
            split = self._split(s, spec)
            arrays = self._arrays(s, split)
            key = split.along(s.axes), self._result_spec(s, split, call), tuple(arrays)
            groups[key][i] = arrays, split.spec

        def reduce(key: tuple[AxisComm, PartitionSpec, Any], group: dict[int, Any]) -> Any:
            comm, result_spec, names = key
            arrays = {name: {i: each[name] for i, (each, _) in group.items()} for name in names}
            specs = dict.fromkeys(names, {i: spec for i, (_, spec) in group.items()})
            return jax.shard_map(
                lambda shards: call.run(comm, shards), in_specs=(specs,), out_specs=result_spec
            )(arrays)

        def joined(*parts: dict[int, Array]) -> PyTree:
            results = [y for _, y in sorted(collections.ChainMap(*parts).items())]
            if self.like:  # Drop the padding.
                results = [
                    lax.slice(y, [0] * y.ndim, s.x.shape)
                    for y, s in zip(results, leaves, strict=True)
                ]
            return jax.tree.unflatten(structure, results)

        results = [reduce(key, group) for key, group in groups.items()]
        return jax.tree.map(joined, *results, is_leaf=lambda node: isinstance(node, dict))


ENTRIES = Entries()
