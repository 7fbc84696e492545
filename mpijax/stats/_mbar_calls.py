"""Checks the arguments of MBAR's functions, and makes each a program that takes global arrays."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from .._arrays.leaves import PyTree, as_arrays, float_dtype, widened
from .._platform import checks
from .._primitive.eager import public
from .._spmd.splits import Rows
from .._summaries.samples import as_array, as_real
from ..comm import CommLike
from . import _mbar_targets as targets
from ._layout import check_no_keys
from ._mbar_fit import Samples, Solution, fit

_DEFAULT_MAXITER = 500


def _as_real_array(value: Any, argument: str) -> Array:
    array = as_array(value, argument)
    if jnp.iscomplexobj(array):
        raise TypeError(f"mpijax: {argument} must be real, not {array.dtype}")
    return array


def as_energies(u: Any) -> Array:
    """Checks the shape of ``u``. The dtype stays, because a conversion would copy the array."""
    u = _as_real_array(u, "u")
    if u.ndim not in (2, 3) or 0 in u.shape[1:]:
        raise ValueError(
            f"mpijax: u has shape {u.shape}, but must be (samples, states) or (chains, draws, "
            "states), with at least one draw and state. Pass u[:0] on a rank without samples."
        )
    return u


def _as_states(state: Any, u: Array) -> Array:
    """Returns the index of each sample's state, in the shape of ``u[..., 0]``."""
    state, layout = as_array(state, "state"), u.shape[:-1]
    if not jnp.issubdtype(state.dtype, jnp.integer):
        raise TypeError(f"mpijax: state must hold integers, the states' indices, not {state.dtype}")
    if state.shape not in (layout, layout[:1]):
        shapes = " or ".join(map(str, dict.fromkeys([layout[:1], layout])))
        raise ValueError(
            f"mpijax: state has shape {state.shape}, but must be {shapes} for u of shape "
            f"{u.shape}. Pass the index of the state that each sample was drawn from, and put the "
            "states on the last axis of u. For pymbar's u_kn and N_k, pass u_kn.T and "
            "np.repeat(np.arange(len(N_k)), N_k)."
        )
    return lax.broadcast_in_dim(state.astype(int), layout, range(state.ndim))


def _as_initial(initial: Any, states: int, dtype: Any) -> Array:
    """Returns the user's guess of the free energies, or infinities if there is none."""
    if initial is None:
        return jnp.full(states, jnp.inf, dtype)
    initial = _as_real_array(initial, "initial")
    if initial.shape != (states,):
        raise ValueError(
            f"mpijax: initial has shape {initial.shape}, but must be ({states},). Pass one free "
            "energy for each state, or None."
        )
    return initial.astype(dtype)


def _as_target(u_target: Any, samples: Samples) -> Array:
    u_target = widened(_as_real_array(u_target, "u_target"))
    if u_target.shape != samples.own.shape:
        raise ValueError(
            f"mpijax: u_target has shape {u_target.shape}, but must be {samples.own.shape}, like "
            "u[..., 0]. Pass each sample's reduced energy in one state, and use jax.vmap for "
            "several states."
        )
    return u_target


def _as_values(values: PyTree, samples: Samples) -> PyTree:
    values, layout = as_arrays(values, "values"), samples.own.shape
    if not jax.tree.leaves(values):
        raise ValueError("mpijax: values has no arrays; pass an array with a value for each sample")
    check_no_keys(values)
    for leaf in jax.tree.leaves(values):
        if leaf.shape[: len(layout)] != layout:
            raise ValueError(
                f"mpijax: values has shape {leaf.shape}, but must begin with {layout}, like u. "
                "Pass a value for each sample."
            )
    return values


def _like_rows_of_u(specs: Any) -> PartitionSpec:
    return PartitionSpec(*specs["u"][:1])


@public(
    "maxiter",
    sharding=Rows(("u", "state"), like=lambda specs: (PartitionSpec(), _like_rows_of_u(specs))),
)
def _mbar(
    u: Array, state: Array, initial: Any, tol: Any, maxiter: int | None, *, comm: CommLike
) -> tuple[Solution, Samples]:
    state = _as_states(state, u)
    dtype = jnp.promote_types(float_dtype(u.dtype), jnp.float32)
    tol = math.sqrt(jnp.finfo(dtype).eps) if tol is None else tol
    tol = lax.stop_gradient(as_real(tol, "tol").astype(dtype))
    maxiter = _DEFAULT_MAXITER if maxiter is None else checks.within(maxiter, "maxiter", 1, 2**31)
    return fit(u, state, _as_initial(initial, u.shape[-1], dtype), tol, maxiter, comm)


@public(sharding=Rows(("samples", "u_target"), like="u_target"))
def _log_weights(samples: Samples, u_target: Array, *, comm: CommLike) -> Array:
    return targets.log_weights(samples, _as_target(u_target, samples), comm)


@public(sharding=Rows(("u", "samples", "u_target")))
def _free_energy(
    solution: Solution, u: Array, samples: Samples, u_target: Array, *, comm: CommLike
) -> Any:
    return targets.free_energy(solution, u, samples, _as_target(u_target, samples), comm)


@public(sharding=Rows(("u", "samples", "values", "u_target")))
def _expectation(
    solution: Solution,
    u: Array,
    samples: Samples,
    values: PyTree,
    u_target: Array,
    *,
    comm: CommLike,
) -> Any:
    values, u_target = _as_values(values, samples), _as_target(u_target, samples)
    return targets.expectation(solution, u, samples, values, u_target, comm)
