"""The least-squares problem that ``lstsq`` and ``sr`` pose, and the form of its solution."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

METHODS = ("auto", "normal", "dual", "cg")

# XLA's operations factorise a whole matrix on every rank up to this order. "auto" leaves the normal
# form at this order too, because XLA allocates memory for both branches of a `cond`.
MAX_WHOLE_ORDER = 8192


class Problem(NamedTuple):
    """The problem of minimising ``|Ax - b|² + Σ damping |x - prior|²`` for each right-hand side.

    Attributes:
        blocks: This rank's samples, as matrices that lie side by side. If they are complex but
            ``b`` is real, then x is real, and each sample's real and imaginary parts are two
            consecutive rows of A.
        b: This rank's entries of the right-hand sides, of shape (vectors, rows).
        weights: The square roots of the samples' normalised weights. A is then the centred samples
            times these factors, and ignores samples of weight zero. With None, A is the samples.
        damping: A real scalar, or a real entry for each column.
        prior: An array of shape (vectors, columns), or None for zero.
    """

    blocks: list[Array]
    b: Array
    weights: Array | None
    damping: Array
    prior: Array | None

    @property
    def columns(self) -> int:
        return sum(block.shape[1] for block in self.blocks)

    @property
    def splits_complex(self) -> bool:
        return jnp.iscomplexobj(self.blocks[0]) and not jnp.iscomplexobj(self.b)

    def prefers_dual(self, rows: Any) -> Any:
        """Returns whether "auto" takes the dual form, given the rows of A on all ranks.

        The dual form scales each column by its damping. Very unequal dampings would then make the
        matrix ill-conditioned. csrc/linalg/least_squares.cc has the same rule.
        """
        if self.damping.ndim == 0 or self.columns == 0:
            return rows < self.columns
        smallest_ratio = float(jnp.finfo(self.damping.dtype).eps) ** 0.5
        return (rows < self.columns) & (self.damping.min() >= smallest_ratio * self.damping.max())


class Solution(NamedTuple):
    """The results, which are the same on all ranks. Their first axis counts the right-hand sides.

    Attributes:
        x: The solutions, which are NaN if a direct method has failed.
        force: Aᴴb. Like ``residual``, it has no columns unless details were asked for.
        residual: The residual of the normal equations, Aᴴ(b - Ax) - damping (x - prior).
        converged: Whether "cg" converged, or whether a direct method's solution is finite.
        iterations: The iterations of "cg", which are 0 for a direct method.
    """

    x: Array
    force: Array
    residual: Array
    converged: Array
    iterations: Array

    @staticmethod
    def of_direct_method(x: Array, force: Array, residual: Array) -> "Solution":
        return Solution(x, force, residual, jnp.isfinite(x).all(1), jnp.zeros(len(x), jnp.int32))


class Method(NamedTuple):
    """How to solve a problem.

    Attributes:
        name: One of ``METHODS``.
        has_details: Whether to compute the force and the residual. Without those details, the user
            cannot see a failure, so an unconverged solution of "cg" is NaN.
        tol: The tolerance of "cg", or None for the default.
        maxiter: The iteration limit of "cg", or None for the default.
    """

    name: str
    has_details: bool
    tol: Any = None
    maxiter: Any = None


def check_method(method: str) -> None:
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"mpijax: method={method!r} must be one of {', '.join(METHODS)}")
