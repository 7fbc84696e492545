"""Computes the update of stochastic reconfiguration (SR) from the samples of all ranks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays.leaves import PyTree, as_arrays, float_dtype, widened
from .._primitive.eager import public
from .._spmd.axes import AnyComm, choose
from .._spmd.splits import Rows
from .._summaries.samples import as_array, as_real
from ..collectives import allreduce
from ..comm import CommLike
from ..logspace import log_softmax
from .columns import Columns
from .jacobians import PartialDerivatives
from .problems import Method, Problem, check_method
from .routes import count_rows, solve_problem
from .vectors import row_norms

# The residual magnifies errors along the largest eigenvalues of S. In single precision, an update
# that is right to 0.1 % can therefore have a residual of a few per cent.
_MAX_RESIDUAL = {"float32": 0.1, "float64": 1e-4}


class SRInfo(NamedTuple):
    """What ``sr`` has found besides the update. It is the same on all ranks.

    Attributes:
        energy: The weighted mean of the local energies, which is complex if they are.
        variance: The weighted mean of ``|E - energy|²``.
        ess: Kish's effective sample size, ``1 / sum(p²)``. It ignores autocorrelation.
        force: The gradient F of the energy, as a pytree like the update.
        residual: The norm of the residual of the update's equation, relative to the norm of that
            equation's right-hand side.
        converged: Whether the damping is not negative, and the residual is at most 0.1 in single
            precision, or 1e-4 in double precision. If not, discard the update.
    """

    energy: Array
    variance: Array
    ess: Array
    force: PyTree
    residual: Array
    converged: Array


def _is_pair(node: Any) -> bool:
    return isinstance(node, PartialDerivatives)


def _with_pairs(tree: PyTree, jacobian: PyTree, split: Callable[[Array], Any]) -> PyTree:
    """Splits each leaf of a tree like the parameters where the Jacobian has a pair.

    Any other tree is returned unchanged, for the caller to accept or to reject.
    """
    structure: Any = jax.tree.structure(jacobian, is_leaf=_is_pair)
    if structure != jax.tree.structure(tree):
        return tree

    def convert(leaf: Array, like: Any) -> Any:
        return PartialDerivatives(*split(leaf)) if _is_pair(like) else leaf

    return jax.tree.map(convert, tree, jacobian)


def _like_parameters(x: Array, columns: Columns, jacobian: PyTree) -> PyTree:
    """Converts a vector to a pytree with the structure and the dtypes of the parameters."""

    def convert(part: Array, like: Array) -> Array:
        dtype = float_dtype(like.dtype)
        return part.astype(
            jnp.result_type(dtype, 1j) if jnp.iscomplexobj(x) else jnp.finfo(dtype).dtype
        )

    tree = jax.tree.map(convert, columns.unflatten(x), jacobian)
    return jax.tree.map(lambda y: lax.complex(*y) if _is_pair(y) else y, tree, is_leaf=_is_pair)


def _per_sample(value: Any, argument: str, rows: int) -> Array:
    array = as_array(value, argument)
    if array.shape != (rows,):
        raise ValueError(
            f"mpijax: {argument} has shape {array.shape}, but needs an entry for each of the "
            f"{rows} samples of jacobian, in one axis. Flatten it in the order of the samples."
        )
    return widened(array)


def _roots_of_weights(log_weights: Any, like: Array, total: Array | int, comm: AnyComm) -> Array:
    """Returns the square roots of the normalised weights, with the shape and dtype of ``like``."""
    if log_weights is None:
        return jnp.ones_like(like) / jnp.sqrt(jnp.asarray(total, like.dtype))
    logs = _per_sample(log_weights, "log_weights", len(like))
    if jnp.iscomplexobj(logs):
        raise TypeError(
            "mpijax: log_weights must be real, such as 2 * (log_psi - log_sampled).real"
        )
    return jnp.exp(log_softmax(logs.astype(jnp.result_type(logs, like)), comm=comm) / 2).astype(
        like.dtype
    )


def _prior(momentum: Array, previous: PyTree, columns: Columns, jacobian: PyTree) -> Array:
    """Returns ``momentum * previous`` as a matrix of one row. Its dtype is that of ``momentum``."""
    tree = _with_pairs(as_arrays(previous, "previous"), jacobian, lambda x: (x.real, x.imag))
    flat = columns.flatten(
        tree, jnp.result_type(momentum, *jax.tree.leaves(tree)), "previous must be"
    )
    if jnp.iscomplexobj(flat) and not jnp.iscomplexobj(momentum):
        raise TypeError(
            "mpijax: previous is complex where jacobian is that of real parameters. For complex "
            "parameters, pass the same value of holomorphic to log_jacobian and to sr."
        )
    return (momentum * flat).astype(momentum.dtype)[None]


@public("holomorphic", "method", sharding=Rows(("jacobian", "local_energies", "log_weights")))
def sr(
    jacobian: PyTree,
    local_energies: Array,
    *,
    damping: Any,
    log_weights: Array | None = None,
    holomorphic: bool = False,
    momentum: Any = 0.0,
    previous: PyTree = None,
    method: str = "auto",
    comm: CommLike = None,
) -> tuple[PyTree, SRInfo]:
    """Computes the parameter update of stochastic reconfiguration from the samples of all ranks.

    With normalised weights p, let ``O = √p (J - ⟨J⟩)`` and ``ε = √p (E - ⟨E⟩)``. Then

        update = (S + damping)⁻¹ (F + damping · momentum · previous)

    where ``S = Re OᴴO`` and ``F = 2 Re Oᴴε``, or the same without Re if ``holomorphic``. F is the
    gradient of the energy, so subtract the learning rate times the update from the parameters.

    Args:
        jacobian: ∂ log ψ / ∂θ for this rank's samples, not centred, as ``log_jacobian`` returns it.
            It is a pytree like the parameters, with the samples first. There may be any number of
            samples. The solve has the precision of this argument.
        local_energies: This rank's real or complex local energies, of shape (samples,).
        damping: The shift of the diagonal of S, the same on all ranks. It is a non-negative number,
            or a pytree like the parameters. It may be traced.
        log_weights: The logarithms of importance weights, of shape (samples,), up to a constant
            that all ranks share. A sample at ``-inf`` is ignored, even if its energy or its
            derivatives are not finite. The default is equal weights.
        holomorphic: Whether ``jacobian`` holds the complex derivatives of a holomorphic function.
            Otherwise a complex leaf is the derivative of a complex amplitude by real parameters.
        momentum: The momentum of the SPRING method, the same on all ranks. It may be traced.
        previous: The update of the previous step, the same on all ranks. None counts as zero.
        method: ``"normal"`` (SR), ``"dual"`` (minSR), ``"cg"`` or ``"auto"``, as for ``lstsq``.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        A pair ``(update, info)``, the same on all ranks. The update has the structure and the
        dtypes of the parameters, and ``info`` is an ``SRInfo``. If the solve fails, for example
        because one sample is NaN, the update is NaN and ``info.converged`` is False.

    Raises:
        ValueError: If the shapes of the arguments do not fit together, or the method is unknown.
        TypeError: If ``holomorphic`` contradicts ``jacobian`` or ``previous``.
        jax.errors.JaxRuntimeError: On all ranks, if ``damping`` or ``momentum`` differs.

    Communication:
        Collective: what ``lstsq`` takes with ``return_info``, one or two allreduces of P numbers
        for the mean of the Jacobian, and two small allreduces, or three with ``log_weights``.

    Examples:
        On two ranks, as rank 0 sees it. A Gaussian that is too wide for a harmonic oscillator has
        ``log ψ = -a x²`` with ``a`` below 0.5, and subtracting the update raises ``a``:

        >>> a, x = 0.25, jnp.array([0.5, 1.0]) + mpijax.rank()
        >>> jacobian = mpijax.linalg.log_jacobian(lambda a, x: -a * x**2, a, x)
        >>> update, info = mpijax.linalg.sr(jacobian, a + (0.5 - 2 * a**2) * x**2, damping=0.0)
        >>> round(float(update), 3), bool(info.converged)
        (-0.75, True)
    """
    check_method(method)
    comm, jacobian = choose(comm), as_arrays(jacobian, "jacobian")
    columns = Columns(jacobian, "jacobian")
    energies = _per_sample(local_energies, "local_energies", columns.rows)
    if holomorphic and any(map(_is_pair, jax.tree.leaves(jacobian, is_leaf=_is_pair))):
        raise TypeError(
            "mpijax: holomorphic is set, but jacobian was computed without it; pass the same value "
            "to log_jacobian and to sr"
        )
    # `dtype` is that of the unknowns, which are real unless the amplitude is holomorphic.
    real = jnp.finfo(columns.dtype).dtype
    is_complex = holomorphic and (columns.dtype != real or jnp.iscomplexobj(energies))
    dtype = jnp.result_type(real, 1j) if is_complex else real
    damping = columns.damping(_with_pairs(damping, jacobian, lambda d: (d, d)), dtype)
    momentum = as_real(momentum, "momentum").astype(real)
    remark = f"rows of {columns.describe()} as {columns.dtype}, {dtype} update, method={method}"
    agreed = "damping or momentum", jnp.append(damping, momentum)
    samples = count_rows("sr", columns.rows, remark, agreed, comm)

    # Centre the energies in their own precision, which may be higher than that of the solve.
    energies = energies.astype(jnp.result_type(energies, real))
    roots = _roots_of_weights(log_weights, energies.real, samples, comm)
    energies, p = jnp.where(roots != 0, energies, 0), roots**2
    total, squares, weighted = allreduce((p.sum(), (p**2).sum(), (p * energies).sum()), comm=comm)
    energy = weighted / total
    # Correct the rounding error of the mean, so that an eigenstate has a force of exactly zero.
    gaps = energies - energy
    offset, spread = allreduce(((p * gaps).sum(), (p * (gaps * gaps.conj()).real).sum()), comm=comm)
    offset = lax.stop_gradient(offset / total)
    energy, variance = energy + offset, jnp.maximum(spread / total - abs(offset) ** 2, 0)
    excess = roots * (energies - energy)

    blocks = columns.blocks(jnp.result_type(columns.dtype, dtype))
    if is_complex or not jnp.iscomplexobj(blocks[0]):
        b, rows = excess if is_complex else excess.real, samples
    else:
        parts = [lax.expand_dims(part, [1]) for part in (excess.real, excess.imag)]
        b, rows = lax.concatenate(parts, 1), 2 * samples
    prior = None
    if previous is not None:
        prior = _prior(momentum.astype(dtype), previous, columns, jacobian)
    problem = Problem(
        blocks, 2 * b.reshape(1, b.size).astype(dtype), roots.astype(real), damping, prior
    )
    found = solve_problem("sr", problem, rows, Method(method, has_details=True), comm)

    rhs = found.force if prior is None else found.force + damping * prior
    error, size = row_norms(lax.stop_gradient(lax.concatenate([found.residual, rhs], 0)))
    is_finite = jnp.isfinite(energy) & jnp.isfinite(error)
    residual = jnp.where(is_finite, error / jnp.where(error == 0, 1, size), jnp.nan)
    converged = (residual <= _MAX_RESIDUAL[real.name]) & jnp.all(damping >= 0)
    x = found.x[0] * jnp.where(is_finite, 1, jnp.nan).astype(real)
    update, force = (_like_parameters(v, columns, jacobian) for v in (x, found.force[0]))
    return update, SRInfo(energy, variance, total**2 / squares, force, residual, converged)
