"""Turns off JAX's strict modes during mpijax's own arithmetic.

Users enable these checks to find mistakes in their own code. mpijax's code relies on promotion and
on transfers from the host, and should work whichever checks are enabled.
"""

import contextlib
from collections.abc import Iterator

import jax

from .._jax.nan_checks import nan_checks_off


@contextlib.contextmanager
def strict_modes_off() -> Iterator[None]:
    """Allows rank and dtype promotion, transfers, NaN and infinity within the block."""
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.transfer_guard("allow"),
        nan_checks_off(),  # The branches that jnp.where discards may hold any value.
    ):
        yield
