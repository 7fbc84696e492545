"""The exchange of ghost cells between the blocks of a grid."""

import dataclasses
import functools
from typing import Any

from jax import Array

from .._platform.settings import config
from .._primitive.operation import Arrays, Operation
from .._primitive.plan import Options, Plan, in_words
from . import move
from .reduce import summing


@dataclasses.dataclass(frozen=True)
class Halo(Options):
    widths: tuple[int, ...]
    neighbours: tuple[int, ...]  # below and above, for each axis; -1 at an open end
    is_adjoint: bool = False

    @property
    def own_axes(self) -> int:  # type: ignore[override]
        return len(self.widths)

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
    """A shift along one line of the grid. Other lines have faces of other shapes."""

    dest: int
    source: int
    own_axes: int = 0

    def attributes(self, plan: Plan) -> dict[str, Any]:
        return {"dest": self.dest, "source": self.source}


def _face(halo: Halo, field: Array, axis: int, side: int, is_ghost: bool) -> tuple[slice, ...]:
    """As ``Face`` in csrc/transport/halos.cc: it takes along the ghost cells of earlier axes."""

    def along(i: int) -> slice:
        length, width = field.shape[i], halo.widths[i]
        if i == axis:
            inset = 0 if is_ghost else width
            start = length - width - inset if side else inset
            return slice(start, start + width)
        below, above = (0 if i < axis and n >= 0 else width for n in halo.neighbours[2 * i :][:2])
        return slice(below, length - above)

    return tuple(map(along, range(len(halo.widths))))


def _by_shifts(plan: Plan[Halo], *operands: Array) -> Arrays:
    """The exchange with XLA cutting out the faces, and NCCL moving them."""
    halo, fields = plan.options, list(operands)
    turns = [(axis, side) for axis, width in enumerate(halo.widths) if width for side in (0, 1)]
    for axis, side in reversed(turns) if halo.is_adjoint else turns:
        dest, source = (halo.neighbours[2 * axis + each] for each in (side, 1 - side))
        faces = plan.using(_Faces(dest, source, len(halo.widths)))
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


def _composed(_: Operation, plan: Plan[Halo], _avals: Any) -> Any:
    # The comparison would count the pieces of a staged face, of which lines have different numbers.
    return None if config.check or config.strict else functools.partial(_by_shifts, plan)


exchange: Operation = Operation(
    "exchange",
    transpose=lambda plan, cts, _: exchange.bind(
        plan.but(is_adjoint=not plan.options.is_adjoint), cts
    ),
    composed=_composed,
)
