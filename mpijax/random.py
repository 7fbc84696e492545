"""Random keys for programs that run on several ranks."""

import secrets

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._jax.private import is_eager
from ._primitive.modes import lenient
from .collectives import bcast
from .comm import CommLike, resolve

# fold_in(key, i) is split(key, n)[i], so the streams branch off where no split reaches.
_RANK_STREAMS = np.uint32(0xFFFF_FF6D)


def rank_key(key: Array, *, comm: CommLike = None) -> Array:
    """A key of this rank's own, independent of the other ranks' and of ``split(key)``."""
    with lenient():
        return jax.random.fold_in(jax.random.fold_in(key, _RANK_STREAMS), resolve(comm).rank)


def shared_key(key: Array | None = None, *, comm: CommLike = None) -> Array:
    """Rank 0's ``key`` on every rank, or a fresh one from the operating system if it is None."""
    if key is None:
        if not is_eager():
            raise ValueError(
                "mpijax: shared_key(key=None) under a JAX transformation would compile one fixed "
                "key into the program. Make the key outside, and pass it in."
            )
        with lenient():
            words = jax.random.key_data(jax.random.key(0)).shape
            entropy = np.frombuffer(secrets.token_bytes(4 * words[0]), np.uint32)
            key = jax.random.wrap_key_data(jnp.asarray(entropy))
    return bcast(key, comm=comm)
