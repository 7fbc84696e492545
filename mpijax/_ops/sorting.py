"""Sorting, searching and cumulative operations of local arrays, by C++ kernels on a CPU.

XLA builds a search or a cumulative operation from about ten kernels, and compiling those kernels
took half of the first call of a rank-based diagnostic. Other platforms use XLA's operations.

Keys and counts are vectors of uint32 or uint64.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .. import _native
from .._spmd.axes import varying_like


@functools.cache
def _register() -> None:
    for name, handler in _native.sorting_targets().items():
        jax.ffi.register_ffi_target(name, handler, platform="cpu")


def _run(name: str, by_xla: Callable[..., Any], *arrays: Array) -> Any:
    """Returns ``by_xla(*arrays)``, which on a CPU the kernel of that name computes."""
    _register()
    by_xla = jax.jit(by_xla)  # The two uses below then share one trace.
    results = jax.eval_shape(by_xla, *arrays)
    kernel = jax.ffi.ffi_call(f"local_{name}_of_mpijax", results, vmap_method="broadcast_all")
    return lax.platform_dependent(*arrays, cpu=kernel, default=by_xla)


def sort(keys: Array) -> Array:
    return _run("sort", lambda keys: jnp.sort(keys, stable=False), keys)


def sort_with_order(keys: Array) -> list[Array]:
    """Returns the sorted keys, and the index that each had before. Ties have any order."""

    def by_xla(keys: Array) -> list[Array]:
        return list(
            lax.sort_key_val(keys, varying_like(jnp.arange(len(keys)), keys), is_stable=False)
        )

    return _run("sort_with_order", by_xla, keys)


def searchsorted(table: Array, keys: Array) -> Array:
    """Returns for each key the number of entries below it in the sorted vector ``table``."""
    return _run("searchsorted", jnp.searchsorted, table, keys.ravel()).reshape(keys.shape)


def cumsum(counts: Array) -> Array:
    return _run("cumsum", lax.cumsum, counts)


@jax.custom_jvp
def cummin(x: Array) -> Array:
    """Returns the cumulative minimum of float32 or float64 values along the first axis."""
    rows = jnp.moveaxis(x, 0, -1)
    return jnp.moveaxis(_run("cummin", lambda rows: lax.cummin(rows, x.ndim - 1), rows), -1, 0)


cummin.defjvp(lambda primals, tangents: jax.jvp(lax.cummin, primals, tangents))
