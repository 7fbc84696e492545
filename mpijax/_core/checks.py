"""Checks of static arguments."""

import operator
from typing import Any

from ..comm import Comm


def integer(value: Any, argument: str) -> int:
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(
        f"mpijax: {argument} must be a Python integer, known while tracing; got {value!r}"
    )


def member(rank: Any, argument: str, comm: Comm) -> int:
    if not 0 <= (rank := integer(rank, argument)) < comm.size:
        raise ValueError(
            f"mpijax: {argument}={rank} is not a rank of this communicator; "
            f"pass a number from 0 to {comm.size - 1}"
        )
    return rank


def axis_in(axis: Any, argument: str, ndim: int) -> int:
    """The axis, counted from the front."""
    if not -ndim <= (axis := integer(axis, argument)) < ndim:
        raise ValueError(f"mpijax: {argument}={axis} is out of range for {ndim} dimensions")
    return axis % ndim
