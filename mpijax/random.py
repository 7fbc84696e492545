"""Random keys for programs on several ranks: per rank, per item, or shared by all ranks."""

import functools
import secrets

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._jax.private import is_eager
from ._primitive.modes import strict_modes_off
from ._spmd.axes import choose, devices_cover_job
from ._spmd.global_arrays import local_unless_global
from .collectives import bcast
from .comm import CommLike, resolve
from .partitions import Partition

# fold_in(key, i) equals split(key, n)[i], so folding in a rank or an index directly would repeat
# keys that the user gets from split(). One of these constants is folded in first. Both are just
# below 2**32, an index that no realistic split() reaches.
_RANK_STREAMS, _ITEM_STREAMS = np.uint32(0xFFFF_FF6D), np.uint32(0xFFFF_FF6E)

__all__ = ["item_keys", "rank_key", "shared_key"]


@local_unless_global
def rank_key(key: Array, *, comm: CommLike = None) -> Array:
    """Derives a different random key for each rank from a shared key.

    The result is independent of the other ranks' keys, and of ``jax.random.split(key)``. Use
    ``item_keys`` if the random numbers must not depend on the number of ranks.

    Args:
        key: A random key, usually the same on all ranks.
        comm: The communicator or the mesh axes whose rank is folded into the key. The default is
            the world, or inside ``shard_map`` all its axes.

    Returns:
        One key of the same kind as ``key``.

    Communication:
        None.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> key = mpijax.random.rank_key(jax.random.key(0))
        >>> first, second = mpijax.allgather(jax.random.key_data(key)).tolist()
        >>> first == second
        False
    """
    with strict_modes_off():
        # Where the devices do not cover the job, the default stays MPI's ranks, even in shard_map.
        ranks = resolve(None) if comm is None and not devices_cover_job() else choose(comm)
        return jax.random.fold_in(jax.random.fold_in(key, _RANK_STREAMS), ranks.rank)


@functools.partial(jax.jit, inline=True)
def _keys_of(key: Array, part: Partition) -> Array:
    indices = np.uint32(part.start) + jax.lax.iota(np.uint32, part.stop - part.start)
    return jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(key, _ITEM_STREAMS), indices)


@local_unless_global
def item_keys(key: Array, part: Partition, *, comm: CommLike = None) -> Array:
    """Derives one random key for each of this rank's items, such as Markov chains.

    Each key depends only on ``key`` and on the item's global index, so an item draws the same
    numbers on any number of ranks. That holds for JAX's default generator. With the ``rbg``
    generators, draws under ``vmap`` also depend on the batch.

    Args:
        key: A random key, the same on all ranks.
        part: The split of the items over the ranks, from ``mpijax.partition``.
        comm: Not used, because ``part`` already holds its communicator.

    Returns:
        An array of ``part.stop - part.start`` keys.

    Raises:
        TypeError: If ``part`` is not a ``Partition``.
        ValueError: If ``part`` has ``2**32`` items or more.

    Communication:
        None.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> mpijax.random.item_keys(jax.random.key(0), mpijax.partition(5)).shape
        (3,)
    """
    if not isinstance(part, Partition):
        raise TypeError(f"mpijax: part must come from mpijax.partition(n), but is {part!r}")
    if part.total >= 2**32:
        raise ValueError(
            f"mpijax: part has {part.total} items, but item_keys supports fewer than 2**32"
        )
    with strict_modes_off():
        return _keys_of(key, part)


@local_unless_global
def shared_key(key: Array | None = None, *, comm: CommLike = None) -> Array:
    """Returns the same random key on every rank.

    Args:
        key: A random key on every rank, of which rank 0's is used. With None, rank 0 seeds a new
            key from the operating system.
        comm: A communicator, or mesh axes. The default is the world, or inside ``shard_map`` all
            its axes.

    Returns:
        Rank 0's key.

    Raises:
        ValueError: If ``key`` is None under a JAX transformation, where the new key would become a
            constant of the compiled program.

    Communication:
        One broadcast of the key from rank 0.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> key = mpijax.random.shared_key()
        >>> mpijax.assert_replicated(key)
    """
    if key is None:
        if not is_eager():
            raise ValueError(
                "mpijax: shared_key(key=None) under a JAX transformation would compile one fixed "
                "key into the program. Create the key outside the transformation, and pass it in."
            )
        with strict_modes_off():
            key_shape = jax.random.key_data(jax.random.key(0)).shape
            entropy = np.frombuffer(secrets.token_bytes(4 * key_shape[0]), np.uint32)
            key = jax.random.wrap_key_data(jnp.asarray(entropy))
    return bcast(key, comm=comm)
