"""JAX's strict modes are for the user's arithmetic, and are off during ours."""

import contextlib
from collections.abc import Iterator

import jax

from .._jax.private import nan_checks_off


@contextlib.contextmanager
def strict_modes_off() -> Iterator[None]:
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.transfer_guard("allow"),
        nan_checks_off(),  # branches that jnp.where discards may hold anything
    ):
        yield
