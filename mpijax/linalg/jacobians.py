"""Computes the per-sample derivatives of a log amplitude, for stochastic reconfiguration."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from .._arrays.leaves import PyTree, as_arrays, is_inexact, label, widened
from .._platform import checks
from .._primitive.modes import strict_modes_off
from .._spmd.axes import as_varying, varying_axes
from .._spmd.global_arrays import call_globally, local_mesh, local_unless_global
from .._spmd.splits import Rows


class PartialDerivatives(NamedTuple):
    """The derivatives of a function that is not holomorphic, by a complex parameter ``x + iy``.

    In a Jacobian, this pair takes the place of the parameter's leaf.

    Attributes:
        by_real: The derivatives by x, with the samples first.
        by_imag: The derivatives by y, in the same shape.
    """

    by_real: Array
    by_imag: Array


def _complex(real: Array, imag: Array) -> Array:
    return lax.complex(widened(real), widened(imag))


def _of_one_sample(
    log_psi: Callable[..., Any], holomorphic: bool, params: PyTree, sample: PyTree
) -> PyTree:
    """Returns the derivatives for one sample."""
    value, pull_back = jax.vjp(lambda params: log_psi(params, sample), params)
    if not isinstance(value, Array) or value.size != 1 or not is_inexact(value):
        raise ValueError(
            "mpijax: log_psi(params, sample) must return one real or complex number for one "
            f"sample, not {jax.tree.map(jax.typeof, value)}. If the function needs a batch, pass "
            "lambda params, x: log_psi(params, x[None])."
        )
    (of_real,) = pull_back(jnp.ones_like(value))
    if holomorphic:
        if not jnp.iscomplexobj(value):
            raise TypeError("mpijax: log_psi is real, so it is not holomorphic; omit holomorphic")
        return of_real

    def partials(gradient: Array) -> Any:
        # JAX's gradient of a real function by x + iy is ∂/∂x - i ∂/∂y.
        is_complex = jnp.iscomplexobj(gradient)
        return PartialDerivatives(gradient.real, -gradient.imag) if is_complex else gradient

    if not jnp.iscomplexobj(value):
        return jax.tree.map(partials, of_real)
    (of_imag,) = pull_back(jnp.full_like(value, -1j))  # The real part of -i log ψ is Im log ψ.
    return jax.tree.map(_complex, jax.tree.map(partials, of_real), jax.tree.map(partials, of_imag))


def _of_all_samples(
    log_psi: Callable[..., Any],
    params: PyTree,
    samples: PyTree,
    holomorphic: bool,
    chunk_size: int | None,
    comm: Any = None,
) -> PyTree:
    """Returns the derivatives for local samples. ``comm`` is what a ``ShardingRule`` passes."""
    # Inside shard_map, JAX would sum the derivatives by a replicated parameter over the shards.
    axes = frozenset().union(*map(varying_axes, jax.tree.leaves(samples)))
    params = jax.tree.map(lambda leaf: as_varying(leaf, axes), params)
    of_one = functools.partial(_of_one_sample, log_psi, holomorphic, params)
    if chunk_size is None or chunk_size >= len(jax.tree.leaves(samples)[0]):
        return jax.vmap(of_one)(samples)
    return lax.map(of_one, samples, batch_size=chunk_size)


def _split_like_samples(specs: dict[str, Any]) -> PartitionSpec:
    return PartitionSpec(jax.tree.leaves(specs["samples"])[0][0])


@local_unless_global
def log_jacobian(
    log_psi: Callable[[PyTree, PyTree], Array],
    params: PyTree,
    samples: PyTree,
    *,
    holomorphic: bool = False,
    chunk_size: int | None = None,
) -> PyTree:
    """Computes ∂ log ψ / ∂θ for each sample, in the form that ``sr`` takes.

    Args:
        log_psi: A function of the parameters and of one sample, which returns the real or complex
            log amplitude. The ``apply`` method of a Flax or NetKet model is such a function. As in
            ``shard_map``, it must not close over arrays on explicit mesh axes.
        params: A pytree of real or complex arrays. It may mix the two.
        samples: This rank's samples: an array, or a pytree of arrays, with the samples first. For
            global arrays, the result is sharded like the samples.
        holomorphic: Whether ``log_psi`` is holomorphic in the parameters, which must then all be
            complex. This halves the work, but is not checked. Pass the same value to ``sr``.
        chunk_size: The number of samples to differentiate at a time on each rank or device, which
            limits the temporary memory. The default is all samples.

    Returns:
        A pytree like ``params``, in which each leaf has a new first axis for the samples. It is not
        centred. A leaf is complex if ``log_psi`` is. Without ``holomorphic``, the place of a
        complex parameter holds its ``PartialDerivatives``.

    Raises:
        TypeError: If a parameter is an integer, or is real although ``holomorphic`` is set.
        ValueError: If ``log_psi`` does not return one number, or the samples have no first axis.

    Communication:
        None.

    Examples:
        >>> log_psi = lambda params, x: -params["width"] * x**2
        >>> jacobian = mpijax.linalg.log_jacobian(log_psi, {"width": 0.5}, jnp.array([1.0, 2.0]))
        >>> jacobian["width"].tolist()
        [-1.0, -4.0]
    """
    if not callable(log_psi):
        raise TypeError("mpijax: log_psi must be a function of the parameters and of one sample")
    if chunk_size is not None:
        chunk_size = checks.within(chunk_size, "chunk_size", 1, 2**63)
    with strict_modes_off():
        params, samples = as_arrays(params, "params"), as_arrays(samples, "samples")
        for path, leaf in jax.tree.leaves_with_path(params):
            if not (jnp.iscomplexobj(leaf) if holomorphic else is_inexact(leaf)):
                wanted = "complex, because holomorphic is set" if holomorphic else "real or complex"
                raise TypeError(
                    f"mpijax: params{label(path)} is {leaf.dtype}, but must be {wanted}"
                )
        lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(samples)}
        if len(lengths) != 1 or () in lengths:
            raise ValueError("mpijax: samples needs arrays with a first axis of the same length")
        arrays = {"params": params, "samples": samples}
        static = {"log_psi": log_psi, "holomorphic": holomorphic, "chunk_size": chunk_size}
        if mesh := local_mesh(arrays):
            rule = Rows(("samples",), check_vma=False, like=_split_like_samples)
            return call_globally(_of_all_samples, rule, mesh, static, arrays)
        return _of_all_samples(log_psi, params, samples, holomorphic, chunk_size)
