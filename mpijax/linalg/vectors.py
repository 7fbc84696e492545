"""Inner products and norms."""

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
from .._summaries.merging import merge
from .._summaries.records import ScaledSum, Total
from ..comm import CommLike

matmul = functools.partial(jnp.matmul, precision="highest")


def adjoint_times(matrix: Array, vector: Array) -> Array:
    return matmul(vector.conj(), matrix).conj()


def leaves_of(x: PyTree, argument: str) -> list[Array]:
    if not (leaves := jax.tree.leaves(as_arrays(x, argument))):
        raise ValueError(
            f"mpijax: {argument} holds no arrays; a rank without entries passes empty ones"
        )
    return leaves


def check_alike(x: PyTree, argument: str, like: PyTree, other: str) -> None:
    ours, theirs = (jax.tree.map(jnp.shape, tree) for tree in (x, like))
    if ours != theirs:
        raise ValueError(
            f"mpijax: {argument} must have the structure and shapes of {other}: {theirs}, "
            f"not {ours}"
        )


@public()
def vdot(x: PyTree, y: PyTree, *, comm: CommLike = None) -> Array:
    """The sum of ``conj(x) * y`` over all leaves and ranks, in one collective."""
    pairs = list(zip(leaves_of(x, "x"), leaves_of(y, "y"), strict=False))
    check_alike(y, "y", x, "x")
    dtype = jnp.result_type(*jax.tree.leaves(pairs))
    is_inexact = jnp.issubdtype(dtype, jnp.inexact)
    wide = [map(widened, pair) for pair in pairs] if is_inexact else pairs
    total = merge("vdot", comm, Total(jnp.asarray(sum(jnp.sum(a.conj() * b) for a, b in wide))))
    return total.astype(dtype) if is_inexact else total


def _euclidean(leaves: list[Array], comm: CommLike) -> Array:
    exponent = jnp.stack([weight_exponent(a, tuple(range(a.ndim))) for a in leaves]).max()
    units = [scaled(leaf, -exponent) for leaf in leaves]
    squares = jnp.asarray(sum(jnp.sum((a * a.conj()).real) for a in units))
    total = merge("norm", comm, ScaledSum(squares, 2 * exponent))
    return scaled(jnp.sqrt(total.value), total.exponent >> 1)


def _other_norm(sizes: Array, ord: float, comm: CommLike) -> Array:
    if ord == 1:
        return reductions.sum(sizes, comm=comm)
    largest = jnp.maximum(extremes.max(sizes, comm=comm), 0)
    if ord == math.inf:
        return largest
    unit = jax.lax.stop_gradient(jnp.where(jnp.isfinite(largest) & (largest > 0), largest, 1))
    total = merge("norm", comm, Total(jnp.sum((sizes / unit) ** ord)), remark=f"ord={ord:g}")
    return unit * total ** (1 / ord)


@public("ord")
def norm(x: PyTree, ord: float = 2, *, comm: CommLike = None) -> Array:
    """The norm of all leaves and ranks as one vector. It overflows only if the result does.

    ``ord`` is at least 1. It takes one collective for 1, 2 and ``inf``, and otherwise two.
    """
    if not isinstance(ord, numbers.Real) or not ord >= 1:
        raise ValueError(f"mpijax: ord={ord!r} must be a Python number from 1 to inf")
    leaves = leaves_of(x, "x")
    dtype = jnp.finfo(float_dtype(jnp.result_type(*leaves))).dtype
    wide = [widened(leaf.astype(jnp.result_type(leaf, dtype))) for leaf in leaves]
    if ord == 2:
        return _euclidean(wide, comm).astype(dtype)
    sizes = jax.lax.concatenate([abs(leaf).ravel() for leaf in wide], 0)
    return _other_norm(sizes, ord, comm).astype(dtype)
