"""Checks that values which all ranks should share have not drifted apart."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from ._arrays import float0
from ._arrays.leaves import Leaves, PyTree, as_arrays, label
from ._primitive.eager import collective, public
from ._primitive.operation import Operation, plan_for
from ._primitive.plan import Options, Plan
from .comm import CommLike


@dataclasses.dataclass(frozen=True)
class _Names(Options):
    names: tuple[str, ...]

    @property
    def num_sent(self) -> int:  # type: ignore[override]
        return len(self.names)

    def attributes(self, plan: Plan) -> dict[str, Any]:
        return {"names": "\n".join(self.names)}

    def select(self, leaves: Sequence[int]) -> Self:
        return dataclasses.replace(self, names=tuple(self.names[i] for i in leaves))


_compare = Operation(
    "assert_replicated",
    shape=lambda plan, shape: shape,
    linearise=lambda *_: [],
    transpose=lambda plan, _, forward: [jnp.zeros(a.shape, a.dtype) for a in forward.avals],
)


@public("caller", "argument")
def check_replicas(x: PyTree, caller: str, argument: str, *, comm: CommLike) -> None:
    x = as_arrays(x, argument)
    leaves, paths = Leaves(x), [label(path) for path, _ in jax.tree.leaves_with_path(x)]
    names = _Names(tuple(argument + path.replace("\n", " ") for path in paths))
    _compare.bind(plan_for(caller, comm, names, labels=leaves.labels), leaves.arrays)


def comparable(x: PyTree) -> PyTree:
    """Without the leaves that hold no data, such as a model's functions; text becomes bytes."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, str | bytes):
            text = leaf.encode() if isinstance(leaf, str) else leaf
            return np.frombuffer(hashlib.blake2b(text, digest_size=16).digest(), np.uint8)
        return None if callable(leaf) or float0.is_float0(leaf) else leaf

    return jax.tree.map(convert, x)


@collective
def assert_replicated(x: PyTree, *, comm: CommLike = None) -> None:
    """Raises on all ranks, with the leaf and the ranks, unless all hold the same bits in ``x``.

    It works under ``jit``, and sends a 64-bit hash of each leaf. Functions in ``x`` are ignored.
    """
    check_replicas(comparable(x), "assert_replicated", "x", comm=comm)
