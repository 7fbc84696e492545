"""The primitive that exchanges ghost cells (halos) between adjacent blocks of a process grid."""

import dataclasses
import functools
from typing import Any, cast

import jax.numpy as jnp
from jax import Array

from .._platform.settings import config
from .._primitive.operation import Arrays, Operation
from .._primitive.plan import Options, Plan, in_words
from .._spmd.axes import AxisComm
from . import move
from .reduce import summing


@dataclasses.dataclass(frozen=True)
class Halo(Options):
    """The options of a halo exchange.

    Attributes:
        widths: The number of ghost cells at each end of each grid axis.
        neighbours: The ranks of the adjacent blocks: for each axis, the rank below and then the
            rank above. The entry is -1 at a boundary that is not periodic.
        is_adjoint: Whether to run the transpose, which adds the ghost cells to the cells that they
            were copied from, and then zeroes the ghost cells.
        periodic: For a grid of mesh axes, whether each axis wraps around. All shards run one
            program, so ``neighbours`` then lists a neighbour on every side.
    """

    widths: tuple[int, ...]
    neighbours: tuple[int, ...]
    is_adjoint: bool = False
    periodic: tuple[bool, ...] = ()

    @property
    def own_axes(self) -> int:  # type: ignore[override]
        """The number of grid axes, along which the ranks' blocks may have different lengths."""
        return len(self.widths)

    def sides(self) -> list[tuple[int, int]]:
        """Returns the axis and the side of each face, in the order in which the faces are sent."""
        return [(axis, side) for axis, width in enumerate(self.widths) if width for side in (0, 1)]

    def shared(self) -> list[str]:
        return in_words(width=self.widths)

    def attributes(self, plan: Plan) -> dict[str, Any]:
        adding = summing(plan).options.attributes(plan)["operators"] if self.is_adjoint else ()
        return {
            "operators": adding,
            "widths": self.widths,
            "neighbours": self.neighbours,
            "is_adjoint": self.is_adjoint,
        }


@dataclasses.dataclass(frozen=True)
class _Faces(Options):
    """The options of a shift that sends one face of each block to the adjacent block.

    The shape of a face depends on the block's position in the grid. ``own_axes`` therefore excludes
    the grid axes from the shapes that the ranks compare.
    """

    dest: int
    source: int
    own_axes: int = 0

    def attributes(self, plan: Plan) -> dict[str, Any]:
        return {"dest": self.dest, "source": self.source}


def _face(halo: Halo, field: Array, axis: int, side: int, is_ghost: bool) -> tuple[slice, ...]:
    """Returns the slices that select one face of a block, like ``Face`` in csrc/transport/halos.cc.

    ``side`` is 0 for the lower end of ``axis`` and 1 for the upper end. ``is_ghost`` selects the
    ghost cells rather than the outermost cells that the rank owns. The face includes the ghost
    cells of earlier axes, which have already been exchanged, so that the corners are filled too.
    """

    def along(i: int) -> slice:
        length, width = field.shape[i], halo.widths[i]
        if i == axis:
            inset = 0 if is_ghost else width
            start = length - width - inset if side else inset
            return slice(start, start + width)
        below, above = (0 if i < axis and n >= 0 else width for n in halo.neighbours[2 * i :][:2])
        return slice(below, length - above)

    return tuple(map(along, range(halo.own_axes)))


def _by_shifts(plan: Plan[Halo], *operands: Array) -> Arrays:
    """Implements the exchange for NCCL: XLA slices out the faces, and shifts move them."""
    halo, fields = plan.options, list(operands)
    for axis, side in reversed(halo.sides()) if halo.is_adjoint else halo.sides():
        dest, source = (halo.neighbours[2 * axis + each] for each in (side, 1 - side))
        faces = plan.using(_Faces(dest, source, halo.own_axes))
        leaving = [_face(halo, x, axis, side, halo.is_adjoint) for x in fields]
        sent = [x[face] for x, face in zip(fields, leaving, strict=True)]
        arrived = move.shift.bind(faces.replace(remark=", ".join(plan.shared())), sent)
        for i, x in enumerate(fields):
            if halo.is_adjoint and dest >= 0:
                x = x.at[leaving[i]].set(0)
            target = x.at[_face(halo, x, axis, 1 - side, not halo.is_adjoint)]
            fields[i] = (
                x if source < 0 else (target.add if halo.is_adjoint else target.set)(arrived[i])
            )
    return fields


def _is_within_grid(halo: Halo, names: AxisComm, field: Array, face: tuple[slice, ...]) -> Array:
    """Returns a mask of the cells of ``face`` that do not lie beyond a non-periodic boundary."""
    mask = jnp.ones((1,) * field.ndim, bool)
    for axis, (name, width) in enumerate(zip(names, halo.widths, strict=True)):
        if not halo.periodic[axis]:
            along, length = AxisComm([name]), field.shape[axis] - 2 * width
            cells = along.rank * length + jnp.arange(-width, length + width)[face[axis]]
            others = [i for i in range(field.ndim) if i != axis]
            mask &= jnp.expand_dims((cells >= 0) & (cells < along.size * length), others)
    return mask


def _on_mesh(plan: Plan[Halo], operands: Arrays) -> Arrays:
    """Implements the exchange for a grid of mesh axes, with a shift for each side of each axis."""
    halo, names, fields = plan.options, cast(AxisComm, plan.comm), list(operands)
    for axis, side in halo.sides():
        shift = plan.using(move.Shift(2 * side - 1, halo.periodic[axis]))
        sent = [x[_face(halo, x, axis, side, False)] for x in fields]
        arrived = move.shift.bind(shift.replace(comm=AxisComm([names[axis]])), sent)
        for i, x in enumerate(fields):
            ghosts = _face(halo, x, axis, 1 - side, True)
            filled = jnp.where(_is_within_grid(halo, names, x, ghosts), arrived[i], x[ghosts])
            fields[i] = x.at[ghosts].set(filled)
    return fields


def _composed(_: Operation, plan: Plan[Halo], _avals: Any) -> Any:
    """Returns the implementation for NCCL, or None to use the exchange's own handler."""
    # Shifts cannot be used when calls are checked. A staged face is sent in pieces, and the check
    # compares every piece between all ranks, but faces of different sizes have different numbers of
    # pieces.
    return None if config.check or config.strict else functools.partial(_by_shifts, plan)


exchange: Operation = Operation(
    "exchange",
    transpose=lambda plan, cts, _: exchange.bind(
        plan.but(is_adjoint=not plan.options.is_adjoint), cts
    ),
    composed=_composed,
    on_mesh=_on_mesh,
)
