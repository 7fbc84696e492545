"""Tells the other ranks of calls that an error has kept this one from making.

csrc/runtime/lockstep.h says what they do about it.
"""

from collections.abc import Iterable

from .. import _native
from .._jax.private import Use, reports_nan

_NOTED = "_mpijax_noted"


def exempt(error: BaseException) -> None:
    """For an error that is accounted for, on its way through further ``except`` clauses."""
    setattr(error, _NOTED, True)


def note(uses: Iterable[Use], error: BaseException) -> None:
    """The calls of a program have been lost, or any number of them."""
    has_run = isinstance(error, FloatingPointError) or reports_nan(error)
    if has_run or hasattr(error, _NOTED):
        return
    exempt(error)
    # A message that is refused, say for its size, is no loss to the ranks that it does not concern.
    lost = {use.comm_id for use in uses if not (use.message and use.message in str(error))}
    for comm_id in lost:
        if comm_id is not None:
            _native.lapse(comm_id)
