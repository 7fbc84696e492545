"""Validates the ``op`` argument of reductions, which is a named operator or a function.

This module also knows which dtypes each named operator accepts, and each operator's identity.
"""

import builtins
import re
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.leaves import PyTree, is_key
from .._platform.mpi import MPI
from .._spmd import loops

# A logical operator converts its operands to booleans, and then runs as the bitwise operator.
LOGICAL = {"land": "band", "lor": "bor", "lxor": "bxor"}
BITWISE = ("band", "bor", "bxor")
NAMES = ("sum", "mean", "prod", "max", "min", "logaddexp", *LOGICAL, *BITWISE)
# Functions such as jnp.sum reduce one array, and would take a second array as an axis or a start
# value. This table maps their names to the operator that the user probably meant.
_REDUCTIONS = {name: name for name in NAMES[:5]} | {"any": "lor", "all": "land"}


def name_of(op: Any) -> str:
    """Returns the name of the operator ``op``, which is a string or an mpi4py constant."""
    if isinstance(op, str) and op in NAMES:
        return op
    for name in NAMES if isinstance(op, MPI.Op) else ():
        if op == getattr(MPI, name.upper(), None):
            return name
    raise ValueError(
        f"mpijax: op={op!r} is not an operator. Pass one of {', '.join(map(repr, NAMES))}, the "
        "matching mpi4py constant, or an associative JAX function of two arrays."
    )


def check_dtype(op: str, leaf: Array) -> None:
    """Raises TypeError if the named operator cannot reduce the dtype of ``leaf``."""
    if is_key(leaf):
        advice = "keys can be moved, but not reduced"
    elif not jnp.issubdtype(leaf.dtype, jnp.inexact):
        advice = "convert it to a floating-point dtype" if op in ("mean", "logaddexp") else ""
    elif op in LOGICAL or op in BITWISE:
        advice = "it needs booleans or integers"
    else:
        advice = "convert it to 16 bits or more" if leaf.dtype.itemsize < 2 else ""
    if advice:
        raise TypeError(f"mpijax: op={op!r} cannot reduce x of dtype {leaf.dtype}; {advice}")


def identity(op: str, dtype: Any) -> np.ndarray:
    """Returns the identity of the named operator: the value that leaves any operand unchanged."""
    if op in ("max", "min", "logaddexp"):
        lowest = op != "min"
        if jnp.issubdtype(dtype, jnp.integer):
            return np.array(jnp.iinfo(dtype).min if lowest else jnp.iinfo(dtype).max, dtype)
        if dtype == jnp.bool_:
            return np.array(not lowest)
        end = -np.inf if lowest else np.inf
        in_both_parts = jnp.issubdtype(dtype, jnp.complexfloating) and op != "logaddexp"
        return np.array(complex(end, end) if in_both_parts else end, dtype)
    return np.array({"prod": 1, "land": 1, "band": -1}.get(op, 0)).astype(dtype)


def is_function(op: Any) -> bool:
    """Returns whether ``op`` is a user's function. Raises for a function such as ``jnp.sum``."""
    name = getattr(op, "__name__", "")
    if name in _REDUCTIONS and any(op is getattr(m, name, None) for m in (builtins, np, jnp)):
        raise TypeError(
            f"mpijax: op={name} reduces one array, but op must combine two. Pass the string "
            f"{_REDUCTIONS[name]!r}."
        )
    return callable(op) and not isinstance(op, MPI.Op)


def describe(op: Callable[[Array, Array], Array], x: PyTree) -> str:
    """Returns the name of ``op`` and a hash of its jaxpr, for the ranks to compare."""
    kinds = dict.fromkeys(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in jax.tree.leaves(x))
    text = "".join(str(jax.make_jaxpr(lambda a, b: op(a, b))(kind, kind)) for kind in kinds)
    digest = zlib.crc32(re.sub(r"0x[0-9a-f]+", "", text).encode())
    return f"op={getattr(op, '__name__', 'a function')} #{digest:08x}"


def fold(op: Callable[[Array, Array], Array], rows: Array, count: Any = None) -> Array:
    """Combines ``rows``, which holds one row for each rank, from left to right with ``op``.

    With ``count``, which may be traced, only that many rows are combined, but at least the first.
    """
    if isinstance(count, int):
        rows, count = rows[: max(count, 1)], None

    def step(total: Array, numbered: tuple[Array, Array]) -> Array:
        result = op(total, row := numbered[1])
        if (jnp.shape(result), jnp.result_type(result)) != (row.shape, row.dtype):
            raise TypeError(
                f"mpijax: op must keep the shape and dtype of its arguments, but turned "
                f"{jax.typeof(row)} into {jax.typeof(result)}"
            )
        return result if count is None else jnp.where(numbered[0] < count, result, total)

    if len(rows) == 1:
        return rows[0]
    return loops.scan(step, rows[0], (jnp.arange(1, len(rows)), rows[1:]))
