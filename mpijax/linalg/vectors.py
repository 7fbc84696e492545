"""Inner products and norms of vectors that are split over the ranks."""

import functools
import math
import numbers

import jax
import jax.numpy as jnp
from jax import Array

from .. import extremes, reductions
from .._arrays.leaves import PyTree, as_arrays, float_dtype, widened
from .._arrays.scaling import scaled, weight_exponent
from .._primitive.eager import public
from .._spmd.splits import Vectors
from .._summaries.merging import merge
from .._summaries.records import ScaledSum, Total
from ..comm import CommLike

matmul = functools.partial(jnp.matmul, precision="highest")


def adjoint_times(matrix: Array, vector: Array) -> Array:
    """Returns ``matrixᴴ @ vector``, without conjugating or transposing the matrix."""
    return matmul(vector.conj(), matrix).conj()


def row_norms(x: Array) -> Array:
    """Returns the 2-norm of each row of a local matrix, without overflow in the squares."""
    exponents = weight_exponent(x, (1,))
    return scaled(jnp.linalg.norm(scaled(x, -exponents[:, None]), axis=1), exponents)


def leaves_of(x: PyTree, argument: str) -> list[Array]:
    """Returns the leaves of ``x`` as arrays, and checks that there is at least one."""
    if not (leaves := jax.tree.leaves(as_arrays(x, argument))):
        raise ValueError(
            f"mpijax: {argument} holds no arrays; on a rank without entries, pass empty arrays"
        )
    return leaves


def check_same_shapes(x: PyTree, argument: str, like: PyTree, other: str) -> None:
    ours, theirs = (jax.tree.map(jnp.shape, tree) for tree in (x, like))
    if ours != theirs:
        raise ValueError(
            f"mpijax: {argument} must have the structure and shapes of {other}: {theirs}, "
            f"not {ours}"
        )


@public(sharding=Vectors(("x", "y")))
def vdot(x: PyTree, y: PyTree, *, comm: CommLike = None) -> Array:
    """Computes the inner product of two vectors that are split over the ranks.

    This is ``np.vdot`` of the whole vectors: the sum of ``conj(x) * y`` over all leaves and ranks.

    Args:
        x: This rank's part of the vector that is conjugated: an array, or a pytree of arrays.
        y: This rank's part of the other vector, with the structure and shapes of ``x``.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        A scalar, the same on all ranks.

    Raises:
        ValueError: If ``x`` and ``y`` differ in structure or shapes, or hold no arrays.

    Communication:
        Collective: one allreduce of a scalar.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> x = jnp.array([3.0 + mpijax.rank()])
        >>> float(mpijax.linalg.vdot(x, x))
        25.0
    """
    pairs = list(zip(leaves_of(x, "x"), leaves_of(y, "y"), strict=False))
    check_same_shapes(y, "y", x, "x")
    dtype = jnp.result_type(*jax.tree.leaves(pairs))
    is_inexact = jnp.issubdtype(dtype, jnp.inexact)
    wide = [map(widened, pair) for pair in pairs] if is_inexact else pairs
    total = merge("vdot", comm, Total(jnp.asarray(sum(jnp.sum(a.conj() * b) for a, b in wide))))
    return total.astype(dtype) if is_inexact else total


def _euclidean(leaves: list[Array], comm: CommLike) -> Array:
    """Returns the 2-norm. Scaling by a power of two keeps the squares within range."""
    exponent = jnp.stack([weight_exponent(a, tuple(range(a.ndim))) for a in leaves]).max()
    units = [scaled(leaf, -exponent) for leaf in leaves]
    squares = jnp.asarray(sum(jnp.sum((a * a.conj()).real) for a in units))
    total = merge("norm", comm, ScaledSum(squares, 2 * exponent))
    return scaled(jnp.sqrt(total.value), total.exponent >> 1)


def _p_norm(magnitudes: Array, ord: float, comm: CommLike) -> Array:
    """Returns a norm other than the 2-norm, given the absolute values of the entries."""
    if ord == 1:
        return reductions.sum(magnitudes, comm=comm)
    largest = jnp.maximum(extremes.max(magnitudes, comm=comm), 0)
    if ord == math.inf:
        return largest
    unit = jax.lax.stop_gradient(jnp.where(jnp.isfinite(largest) & (largest > 0), largest, 1))
    total = merge("norm", comm, Total(jnp.sum((magnitudes / unit) ** ord)), remark=f"ord={ord:g}")
    return unit * total ** (1 / ord)


@public("ord", sharding=Vectors(("x",)))
def norm(x: PyTree, ord: float = 2, *, comm: CommLike = None) -> Array:
    """Computes the norm of a vector that is split over the ranks.

    This is ``np.linalg.norm`` of all leaves and ranks, flattened into one vector. It overflows only
    if the result itself is out of range.

    Args:
        x: This rank's part of the vector: an array, or a pytree of arrays.
        ord: The order of the norm, a Python number from 1 to ``inf``.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        A real scalar, the same on all ranks.

    Raises:
        ValueError: If ``ord`` is not a number of at least 1, or ``x`` holds no arrays.

    Communication:
        Collective: one small allreduce for the orders 1, 2 and ``inf``, and two for other orders.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> float(mpijax.linalg.norm(jnp.array([3.0 + mpijax.rank()])))
        5.0
    """
    if not isinstance(ord, numbers.Real) or not ord >= 1:
        raise ValueError(f"mpijax: ord={ord!r} must be a Python number from 1 to inf")
    leaves = leaves_of(x, "x")
    dtype = jnp.finfo(float_dtype(jnp.result_type(*leaves))).dtype
    wide = [widened(leaf.astype(jnp.result_type(leaf, dtype))) for leaf in leaves]
    if ord == 2:
        return _euclidean(wide, comm).astype(dtype)
    magnitudes = jax.lax.concatenate([abs(leaf).ravel() for leaf in wide], 0)
    return _p_norm(magnitudes, ord, comm).astype(dtype)
