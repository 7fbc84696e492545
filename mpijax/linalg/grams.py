"""The Gram matrix of rows that are split over the ranks."""

import jax.numpy as jnp
from jax import Array, lax

from .._arrays.leaves import PyTree
from .._ops.gram import local_gram
from .._primitive.eager import public
from .._spmd.splits import Rows
from .._summaries.merging import merge
from .._summaries.records import Total
from ..comm import CommLike
from .columns import Columns


def sum_hermitian(matrix: Array, comm: CommLike, remark: str = "") -> Array:
    """Sums a Hermitian matrix over the ranks, and sends only one triangle.

    The triangle travels as rectangles, like LAPACK's rectangular full packed format: the block
    below the diagonal, one square that holds a triangle of each diagonal block, and a diagonal.
    """
    order, half = len(matrix), (len(matrix) + 1) // 2
    even = jnp.pad(matrix, (0, order % 2))
    first, below, second = even[:half, :half], even[half:, :half], even[half:, half:]
    is_lower = jnp.tri(half, dtype=bool)
    parts = [below, jnp.where(is_lower, first, second), jnp.diagonal(second)[None]]
    packed = merge("gram", comm, Total(lax.concatenate(parts, 0)), remark)
    below, square, diagonal = lax.split(packed, [half, half, 1])
    first = jnp.where(is_lower, square, square.conj().T)
    second = jnp.where(is_lower, square.conj().T, square)
    second = jnp.where(jnp.eye(half, dtype=bool), diagonal, second)
    return jnp.block([[first, below.conj().T], [below, second]])[:order, :order]


@public(sharding=Rows(("a",)))
def gram(a: PyTree, *, comm: CommLike = None) -> Array:
    """Computes ``AᴴA`` for a matrix whose rows are split over the ranks.

    On a CPU it uses BLAS's ``syrk`` or ``herk``, which compute only one triangle.

    Args:
        a: This rank's rows of A, of which there may be any number. It is a matrix, or a pytree of
            arrays of shape (rows, ...), whose flattened rows lie side by side in A.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        The P × P Hermitian matrix, where P is the number of columns. It is the same on all ranks,
        and has at least single precision.

    Raises:
        ValueError: If the leaves of ``a`` differ in their numbers of rows.

    Communication:
        Collective: one allreduce of a triangle, which has about P² / 2 numbers.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> mpijax.linalg.gram(jnp.array([[1.0, 2.0 + mpijax.rank()]])).tolist()
        [[2.0, 5.0], [5.0, 13.0]]
    """
    columns = Columns(a, "a")
    matrix = lax.concatenate(columns.blocks(columns.dtype), 1)
    return sum_hermitian(local_gram(matrix, False), comm, f"rows of {columns.describe()}")
