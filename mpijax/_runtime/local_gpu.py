"""Assigns one of a node's GPUs to each rank."""

import os

import jax

from .. import _native
from .._jax.private import backends_are_initialized
from .communicator import placements, ranks_on_host, world


def use_local_gpu() -> int | None:
    """Restricts JAX to one GPU, which is chosen by this rank's position on its machine.

    Call this function right after the imports, before JAX creates any array or device. The ranks of
    a machine that see the same GPUs take those GPUs in rank order. If there are more ranks than
    GPUs, they are assigned round-robin, and JAX is told not to preallocate GPU memory.

    Returns:
        The index of the chosen GPU among the visible GPUs, or None if no GPU is visible.

    Raises:
        RuntimeError: If JAX has already initialized its back ends.

    Communication:
        None.

    Examples:
        At the top of a script, on rank 1 of a node with two GPUs:

        >>> mpijax.use_local_gpu()  # doctest: +SKIP
        1
    """
    if backends_are_initialized():
        raise RuntimeError(
            "mpijax: JAX has already started; call use_local_gpu() right after the imports"
        )
    count, visible = _native.gpu_count(), placements[world().rank].gpus
    sharing_ranks = [rank for rank in ranks_on_host() if placements[rank].gpus == visible]
    if count == 0:
        return None
    index = sharing_ranks.index(world().rank) % count
    jax.config.update("jax_cuda_visible_devices", str(index))
    if len(sharing_ranks) > count:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return index
