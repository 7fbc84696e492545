"""Formats the results of the statistics for their ``repr``."""

import math
from typing import Any

import jax
import numpy as np


def _is_concrete(field: Any) -> bool:
    concrete = isinstance(field, jax.Array | np.ndarray | np.generic | int | float | complex)
    return concrete and not isinstance(field, jax.core.Tracer)


def printable(*fields: Any) -> bool:
    """Returns whether all fields are concrete numbers, rather than tracers or other objects."""
    return all(map(_is_concrete, fields))


def by_field(result: Any) -> str:
    """Formats a named tuple in the default way, as ``Name(field=value, ...)``."""
    fields = (f"{name}={value!r}" for name, value in result._asdict().items())
    return f"{type(result).__name__}({', '.join(fields)})"


def with_error(value: Any, error: Any) -> str:
    """Formats ``value ± error``, rounded to the error's first significant decimal place."""
    value, error = np.asarray(value).item(), float(error)
    if not 0 < error < math.inf:
        return f"{value:.7g} ± {error:g}"
    decimals = max(0, -math.floor(math.log10(error)))
    return f"{value:.{decimals}f} ± {error:.{decimals}f}"


def unless_reliable(reliable: Any) -> str:
    """Returns the warning that follows an error bar for which the data are too few."""
    return "" if np.all(reliable) else " (unreliable)"


def each_entry(describe: Any, *fields: Any) -> str:
    """Broadcasts the fields, calls ``describe`` on each entry, and prints that as NumPy would."""
    arrays = np.broadcast_arrays(*map(np.asarray, fields))
    positions = np.arange(arrays[0].size).reshape(arrays[0].shape)
    return np.array2string(
        positions,
        separator=", ",
        formatter={"int": lambda i: describe(*(a.flat[i] for a in arrays))},
    )


def with_errors(values: Any, errors: Any) -> str:
    """Formats a pytree of arrays, with ``value ± error`` for each entry."""
    return str(jax.tree.map(lambda *pair: each_entry(with_error, *pair), values, errors))
