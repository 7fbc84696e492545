"""Helpers for code that runs on the ranks."""

import contextlib
import importlib
import re

import jax
import jax.numpy as jnp
import numpy as np


class _Lazy:
    """A module that is imported on first use, so that pytest's own process never starts MPI."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_") or attribute == "pytestmark":
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self._name), attribute)


mpijax = _Lazy("mpijax")
MPI = _Lazy("mpi4py.MPI")

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
COMPLEX = ["complex64", "complex128"]


def own(*values):
    """This rank's value."""
    return values[mpijax.rank()]


def random(shape, dtype="float32", seed=0):
    """The same random array on every rank."""
    rng, dtype = np.random.default_rng(seed), jnp.dtype(dtype)
    if dtype == np.bool_:
        return rng.random(shape) < 0.5
    if jnp.issubdtype(dtype, jnp.integer):
        return np.asarray(rng.integers(0, 2**64, shape, np.uint64)).astype(dtype)
    real, imag = rng.normal(size=(2, *shape))
    return np.asarray(real + 1j * imag if dtype.kind == "c" else real).astype(dtype)


def everyones(shape, dtype="float32", seed=0):
    """A random array for each rank, stacked."""
    return random((mpijax.size(), *shape), dtype, seed)


def uneven(x):
    """This rank's rows of ``x``. Shares differ, and of three or more ranks the first has none."""
    size = mpijax.size()
    shares = np.arange(size) + (size < 3)
    edges = np.concatenate([[0], np.cumsum(shares) * len(x) // shares.sum()])
    return x[edges[mpijax.rank()] : edges[mpijax.rank() + 1]]


def on_first_rank(compute):
    """The result of an expensive reference, computed once while the other ranks sleep."""
    found = jax.device_get(compute()) if mpijax.rank() == 0 else None
    mpijax.barrier()
    return MPI.COMM_WORLD.bcast(found)


def _pairs(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected), (actual, expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(e), (np.shape(a), np.shape(e))
        yield np.asarray(a), np.asarray(e)


def assert_close(actual, expected, tolerance=None):
    for a, e in _pairs(actual, expected):
        limit = tolerance or (100 * float(jnp.finfo(a.dtype).eps) if a.dtype.kind in "fc" else 0)
        np.testing.assert_allclose(a.astype(complex), e.astype(complex), rtol=limit, atol=limit)


def assert_identical(actual, expected):
    """The same dtypes and the same bits."""
    for a, e in _pairs(actual, expected):
        assert a.dtype == e.dtype, (a.dtype, e.dtype)
        assert a.tobytes() == e.tobytes(), (a, e)


def assert_same_on_all_ranks(x):
    mpijax.synchronize()
    bits = [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(x)]
    assert all(theirs == bits for theirs in MPI.COMM_WORLD.allgather(bits))


def collectives_in(function, *args):
    """The names of the custom calls in the lowered program."""
    return re.findall(r"custom_call @mpijax_(\w+)", jax.jit(function).lower(*args).as_text())


@contextlib.contextmanager
def compilations():
    """Collects an entry for each program that is compiled."""
    seen = []

    def listen(event, *_, **__):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
