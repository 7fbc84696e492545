"""The primitives for collectives that move data without combining it.

The transposes of ``bcast`` and ``allgather`` are reductions. reduce.py imports this module, and
therefore sets those two transposes itself.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from .._primitive.operation import Arrays, Forward, Operation, Shape
from .._primitive.plan import Options, Plan, in_words
from . import on_mesh


@dataclasses.dataclass(frozen=True)
class Blocks(Options):
    """The options of a collective in which each rank sends or receives a block of rows.

    Attributes:
        root: The root rank, or None for a collective without a root.
        counts: The number of rows of each rank, or None if every rank has one row.
    """

    root: int | None = None
    counts: tuple[int, ...] | None = None

    def rows(self, rank: int) -> int:
        return 1 if self.counts is None else self.counts[rank]

    def shared(self) -> list[str]:
        return in_words(root=self.root, counts=self.counts)

    def attributes(self, plan: Plan) -> dict[str, Any]:
        return {"root": self.root, "counts": self.counts}


@dataclasses.dataclass(frozen=True)
class Shift(Options):
    """The options of a shift, in which each rank sends to the rank ``offset`` places above it."""

    offset: int
    periodic: bool

    def shared(self) -> list[str]:
        return in_words(offset=self.offset, periodic=self.periodic)

    def attributes(self, plan: Plan) -> dict[str, Any]:
        rank, size, nobody = plan.comm.rank, plan.comm.size, -1
        peers = {"dest": rank + self.offset, "source": rank - self.offset}
        return {
            name: peer % size if self.periodic or 0 <= peer < size else nobody
            for name, peer in peers.items()
        }


@dataclasses.dataclass(frozen=True)
class Capacity(Options):
    """The options of ``alltoallv``: the number of rows of the result, which may differ by rank."""

    rows: int


def _gathered_shape(plan: Plan[Blocks], shape: Shape) -> Shape:
    """Returns the shape of a gathered leaf. With a root, the other ranks' results have no rows."""
    receives = plan.options.root in (None, plan.comm.rank)
    return (sum(map(plan.options.rows, range(plan.comm.size))) if receives else 0, *shape[1:])


def _transpose_alltoallv(plan: Plan[Capacity], cotangents: Arrays, forward: Forward) -> Arrays:
    """Sends each row's cotangent back to the rank that sent the row.

    An alltoall of the forward send counts first tells each rank how many rows it has received.
    """
    received = alltoall.bind(plan.using(Blocks()).replace(labels=("",)), forward.controls)
    back = plan.using(Capacity(forward.avals[0].shape[0]))
    return alltoallv.bind(back, [*cotangents, *received])[:-1]


barrier = Operation("barrier")

bcast = Operation("bcast", on_mesh=on_mesh.bcast)

allgather = Operation("allgather", shape=_gathered_shape, by_rows=True, on_mesh=on_mesh.allgather)

gather: Operation = Operation(
    "gather",
    shape=_gathered_shape,
    transpose=lambda plan, cts, _: scatter.bind(plan, cts),
    on_mesh=on_mesh.gather,
    by_rows=True,
)

scatter: Operation = Operation(
    "scatter",
    shape=lambda plan, shape: (plan.options.rows(plan.comm.rank), *shape[1:]),
    transpose=lambda plan, cts, _: gather.bind(plan, cts),
    on_mesh=on_mesh.scatter,
    by_rows=True,
)

alltoall: Operation = Operation(
    "alltoall",
    shape=lambda plan, shape: shape,
    transpose=lambda plan, cts, _: alltoall.bind(plan, cts),
    on_mesh=on_mesh.alltoall,
    by_rows=True,
)

alltoallv: Operation = Operation(
    "alltoallv",
    shape=lambda plan, shape: (plan.options.rows, *shape[1:]),
    transpose=_transpose_alltoallv,
    on_mesh=on_mesh.alltoallv,
    num_controls=1,
    reports=lambda plan: [jax.core.ShapedArray((plan.comm.size,), jnp.result_type(int))],
    by_rows=True,
)

shift: Operation = Operation(
    "shift",
    shape=lambda plan, shape: shape,
    transpose=lambda plan, cts, _: shift.bind(plan.but(offset=-plan.options.offset), cts),
    on_mesh=on_mesh.shift,
)
