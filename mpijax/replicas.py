"""Checks that values which should be the same on all ranks have not drifted apart."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from ._arrays import float0
from ._arrays.leaves import Leaves, PyTree, as_arrays, label
from ._primitive.eager import public
from ._primitive.operation import Operation, plan_for
from ._primitive.plan import Options, Plan
from .comm import CommLike


@dataclasses.dataclass(frozen=True)
class _LeafNames(Options):
    """The options of a comparison: a name for each leaf, which the error message quotes."""

    names: tuple[str, ...]

    @property
    def num_sent(self) -> int:  # type: ignore[override]
        return len(self.names)

    def attributes(self, plan: Plan) -> dict[str, Any]:
        return {"names": "\n".join(self.names)}

    def select(self, leaves: Sequence[int]) -> Self:
        return dataclasses.replace(self, names=tuple(self.names[i] for i in leaves))


# The comparison has no results, so it has no tangents, and its cotangents are zero.
_compare = Operation(
    "assert_replicated",
    shape=lambda plan, shape: shape,
    linearise=lambda *_: [],
    transpose=lambda plan, _, forward: [jnp.zeros(a.shape, a.dtype) for a in forward.avals],
)


@public("caller", "argument")
def check_replicas(x: PyTree, caller: str, argument: str, *, comm: CommLike) -> None:
    """Raises on all ranks unless every leaf of ``x`` has the same hash on all ranks.

    ``caller`` and ``argument`` name the public function and its argument in the error message.
    """
    x = as_arrays(x, argument)
    leaves, paths = Leaves(x), [label(path) for path, _ in jax.tree.leaves_with_path(x)]
    names = _LeafNames(tuple(argument + path.replace("\n", " ") for path in paths))
    _compare.bind(plan_for(caller, comm, names, labels=leaves.labels), leaves.arrays)


def comparable_leaves(x: PyTree) -> PyTree:
    """Drops the callable and ``float0`` leaves of ``x``, and replaces text by its hash."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, str | bytes):
            text = leaf.encode() if isinstance(leaf, str) else leaf
            return np.frombuffer(hashlib.blake2b(text, digest_size=16).digest(), np.uint8)
        return None if callable(leaf) or float0.is_float0(leaf) else leaf

    return jax.tree.map(convert, x)


def assert_replicated(x: PyTree, *, comm: CommLike = None) -> None:
    """Checks that ``x`` has the same bits on all ranks.

    Use it to detect parameters that drift apart. It also works under ``jit``, where the check
    happens each time the program runs.

    Args:
        x: A pytree of arrays, Python scalars and strings. Functions in it are ignored.
        comm: The communicator, a ``Comm`` or an mpi4py intracommunicator. The default is the world.

    Raises:
        jax.errors.JaxRuntimeError: On all ranks, if a leaf differs. The message names the leaf and
            the ranks.

    Communication:
        One collective, which carries a 64-bit hash of each leaf.

    Examples:
        On two ranks, this check passes:

        >>> mpijax.assert_replicated({"step": 3, "total": mpijax.allreduce(mpijax.rank())})
    """
    check_replicas(comparable_leaves(x), "assert_replicated", "x", comm=comm)
