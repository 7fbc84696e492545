"""Builds a reduction with any operator from an alltoall, a local merge and an allgather.

Neither NCCL nor XLA has all of mpijax's operators, so on_stream.py and on_mesh.py share this code.
Each rank merges one chunk of the operand, so the memory does not grow with the number of ranks.
Each chunk is computed on one rank only, so all ranks get identical bits even if their compiled
programs round differently.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._arrays.leaves import is_inexact
from .merges import MERGES, Merge

Arrays = Sequence[Array]


class Fold(NamedTuple):
    """Turns one row for each rank into a single row.

    Attributes:
        function: Maps the rows to an array with one row.
        fields: The length of a record, which a chunk must not cut, or 0 for plain numbers.
    """

    function: Callable[[Array], Array]
    fields: int = 0


def _merged(merge: Merge, rows: Array) -> Array:
    """Merges the ranks' rows pairwise in rank order, and returns an array with one row."""
    dtype = rows.dtype
    if is_inexact(rows):  # Round once, at the end. Records are merged in double precision.
        rows = rows.astype(jnp.promote_types(dtype, jnp.float64 if merge.fields else jnp.float32))
    while (count := len(rows)) > 1:
        rows = jnp.concatenate(
            [merge.function(rows[: count - 1 : 2], rows[1::2]), rows[count // 2 * 2 :]]
        )
    return rows.astype(dtype)


def fold_of(op: str) -> Fold:
    """Returns the fold with the named operator. Its function needs x64 if it merges records."""
    return Fold(lambda rows: _merged(MERGES[op], rows), MERGES[op].fields)


def _as_chunks(leaf: Array, fields: int, size: int) -> Array:
    """Splits a leaf into one chunk for each rank, padding with zeros whose results are dropped.

    The result has shape (ranks, entries), or (ranks, entries, fields) if the entries are records.
    """
    entries = leaf.reshape(-1, *[fields] * bool(fields))
    padding = [(0, -len(entries) % size)] + [(0, 0)] * (entries.ndim - 1)
    return jnp.pad(entries, padding).reshape(size, -(-len(entries) // size), *entries.shape[1:])


def by_chunks(
    leaves: Arrays,
    folds: Sequence[Fold],
    size: int,
    alltoall: Callable[[Arrays], Arrays],
    allgather: Callable[[Arrays], Arrays],
) -> Arrays:
    """Folds each leaf over the ``size`` ranks, and returns the results on all ranks."""
    chunks = [_as_chunks(leaf, fold.fields, size) for leaf, fold in zip(leaves, folds, strict=True)]
    own = [fold.function(rows) for fold, rows in zip(folds, alltoall(chunks), strict=True)]
    joined = zip(allgather(own), leaves, strict=True)
    return [rows.ravel()[: leaf.size].reshape(leaf.shape) for rows, leaf in joined]


def as_sent(op: str, dtype: Any) -> tuple[str, Any]:
    """Returns the operator and the dtype with which a reduction is sent.

    A mean is sent as a sum. Sums and products of half-precision floats are computed in float32.
    """
    op = "sum" if op == "mean" else op
    is_widened = op in ("sum", "prod") and dtype in (jnp.float16, jnp.bfloat16)
    return op, jnp.dtype(jnp.float32) if is_widened else dtype


def as_received(op: str, result: Array, dtype: Any, size: int) -> Array:
    """Undoes ``as_sent`` for the result of a reduction over ``size`` ranks."""
    if op == "mean":
        # Divide the parts separately, because a complex division turns an infinite part into NaN.
        is_complex = jnp.iscomplexobj(result)
        result = (
            lax.complex(result.real / size, result.imag / size) if is_complex else result / size
        )
    return result.astype(dtype)
