"""Validates static arguments, whose values must be known while JAX traces a function.

Each function returns the value as a plain Python ``int`` or ``bool``, or raises an error. The
parameter ``argument`` is the name by which the error message refers to the value.
"""

import operator
from typing import Any

import numpy as np


def integer(value: Any, argument: str) -> int:
    """Checks that ``value`` is an integer. Booleans and traced values are rejected."""
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(
        f"mpijax: {argument} must be a Python integer, known while tracing; got {value!r}"
    )


def flag(value: Any, argument: str) -> bool:
    """Checks that ``value`` is a boolean or a Python integer."""
    if not isinstance(value, int | np.bool_):
        raise TypeError(
            f"mpijax: {argument} must be True or False, known while tracing; got {value!r}"
        )
    return bool(value)


def within(value: Any, argument: str, low: int, end: int, problem: str = "out of range") -> int:
    """Checks that ``value`` is an integer with ``low <= value < end``."""
    if not low <= (value := integer(value, argument)) < end:
        raise ValueError(
            f"mpijax: {argument}={value} is {problem}; pass a number from {low} to {end - 1}"
        )
    return value


def member(rank: Any, argument: str, size: int) -> int:
    """Checks that ``rank`` is a rank of a communicator with ``size`` ranks."""
    return within(rank, argument, 0, size, "not a rank of this communicator")


def axis_in(axis: Any, argument: str, ndim: int) -> int:
    """Checks that ``axis`` is one of ``ndim`` axes, and returns it as a non-negative index."""
    if not -ndim <= (axis := integer(axis, argument)) < ndim:
        raise ValueError(f"mpijax: {argument}={axis} is out of range for {ndim} dimensions")
    return axis % ndim
