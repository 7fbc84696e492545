"""Random keys for programs that run on several ranks."""

import functools
import secrets

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._jax.private import is_eager
from ._primitive.modes import strict_modes_off
from .collectives import bcast
from .comm import CommLike, resolve
from .partitions import Partition

# fold_in(key, i) is split(key, n)[i], so the streams branch off where no split reaches.
_RANK_STREAMS, _ITEM_STREAMS = np.uint32(0xFFFF_FF6D), np.uint32(0xFFFF_FF6E)

__all__ = ["item_keys", "rank_key", "shared_key"]


def rank_key(key: Array, *, comm: CommLike = None) -> Array:
    """A key of this rank's own, independent of the other ranks' and of ``split(key)``."""
    with strict_modes_off():
        return jax.random.fold_in(jax.random.fold_in(key, _RANK_STREAMS), resolve(comm).rank)


@functools.partial(jax.jit, inline=True)
def _keys_of(key: Array, part: Partition) -> Array:
    indices = np.uint32(part.start) + jax.lax.iota(np.uint32, part.stop - part.start)
    return jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(key, _ITEM_STREAMS), indices)


def item_keys(key: Array, part: Partition, *, comm: CommLike = None) -> Array:
    """A key for each of this rank's items, which depends on ``key`` and its global index alone.

    So a chain draws the same numbers on any number of ranks. That holds for JAX's default
    generator; the ``rbg`` kinds depend on the batch. It sends nothing.
    """
    if not isinstance(part, Partition):
        raise TypeError(f"mpijax: part must come from mpijax.partition(n), and not be {part!r}")
    if part.total >= 2**32:
        raise ValueError(f"mpijax: part has {part.total} items; keys are for fewer than 2**32")
    with strict_modes_off():
        return _keys_of(key, part)


def shared_key(key: Array | None = None, *, comm: CommLike = None) -> Array:
    """Rank 0's ``key`` on every rank, or a fresh one from the operating system if it is None."""
    if key is None:
        if not is_eager():
            raise ValueError(
                "mpijax: shared_key(key=None) under a JAX transformation would compile one fixed "
                "key into the program. Make the key outside, and pass it in."
            )
        with strict_modes_off():
            words = jax.random.key_data(jax.random.key(0)).shape
            entropy = np.frombuffer(secrets.token_bytes(4 * words[0]), np.uint32)
            key = jax.random.wrap_key_data(jnp.asarray(entropy))
    return bcast(key, comm=comm)
