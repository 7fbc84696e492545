"""Gives each rank a GPU of its own."""

import os

import jax

from .. import _native
from .._jax.private import backends_are_initialized
from .communicator import placements, ranks_on_host, world


def use_local_gpu() -> int | None:
    """Lets JAX see one GPU only, by this rank's place on its node. Call it before JAX starts.

    With more ranks than GPUs they share them in turn, and JAX is told not to preallocate memory.
    Gives the GPU's index among the visible ones, or None if there is none.
    """
    if backends_are_initialized():
        raise RuntimeError(
            "mpijax: JAX has already started; call use_local_gpu() right after the imports"
        )
    count, visible = _native.gpu_count(), placements[world().rank].gpus
    neighbours = [rank for rank in ranks_on_host() if placements[rank].gpus == visible]
    if count == 0:
        return None
    index = neighbours.index(world().rank) % count
    jax.config.update("jax_cuda_visible_devices", str(index))
    if len(neighbours) > count:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return index
