"""Checks of static arguments."""

import operator
from typing import Any

import numpy as np


def integer(value: Any, argument: str) -> int:
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(
        f"mpijax: {argument} must be a Python integer, known while tracing; got {value!r}"
    )


def flag(value: Any, argument: str) -> bool:
    if not isinstance(value, int | np.bool_):
        raise TypeError(
            f"mpijax: {argument} must be True or False, known while tracing; got {value!r}"
        )
    return bool(value)


def within(value: Any, argument: str, low: int, end: int, fault: str = "out of range") -> int:
    if not low <= (value := integer(value, argument)) < end:
        raise ValueError(
            f"mpijax: {argument}={value} is {fault}; pass a number from {low} to {end - 1}"
        )
    return value


def member(rank: Any, argument: str, size: int) -> int:
    return within(rank, argument, 0, size, "not a rank of this communicator")


def axis_in(axis: Any, argument: str, ndim: int) -> int:
    """The axis, counted from the front."""
    if not -ndim <= (axis := integer(axis, argument)) < ndim:
        raise ValueError(f"mpijax: {argument}={axis} is out of range for {ndim} dimensions")
    return axis % ndim
