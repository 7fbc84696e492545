"""The exchange of ghost cells between the blocks of a grid."""

import dataclasses
from typing import Any

from .._primitive.operation import Operation
from .._primitive.plan import Options, Plan, in_words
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


exchange: Operation = Operation(
    "exchange",
    transpose=lambda plan, cts, _: exchange.bind(
        plan.but(is_adjoint=not plan.options.is_adjoint), cts
    ),
)
