"""Connects mpijax's kernels to the BLAS and LAPACK that SciPy brings, and limits their threads."""

import dataclasses
import functools
from typing import Any

import jax

from .. import _native


@dataclasses.dataclass
class _Share:
    """This rank's share of its node's cores, which ``placement.join_job`` fills in at start-up."""

    cores: int | None = None


share = _Share()


@functools.cache
def load() -> None:
    """Makes the kernels ready. The imports are slow, so they wait until a call needs BLAS."""
    import threadpoolctl  # type: ignore[import-untyped]
    from scipy.linalg import cython_blas, cython_lapack  # type: ignore[import-untyped]

    modules: list[Any] = [cython_blas, cython_lapack]
    _native.bind_blas({name: f for module in modules for name, f in module.__pyx_capi__.items()})
    jax.ffi.register_ffi_target("local_gram_of_mpijax", _native.local_gram_target(), platform="cpu")
    # BLAS starts a thread for each core that it may use, even if other ranks use those cores too.
    for library in threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers:
        if share.cores and library.num_threads > share.cores:
            library.set_num_threads(share.cores)
