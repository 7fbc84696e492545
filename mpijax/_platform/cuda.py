"""Finds out which GPU support is available, without starting JAX's back ends or CUDA."""

import contextlib
import dataclasses
import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path

import jax

from .. import _native
from .settings import config


@dataclasses.dataclass
class _GpuSupport:
    """The GPU support of this job, which ``placement.join_job`` fills in at start-up."""

    has_gpus: bool = False  # True if this rank has a GPU.
    any_rank_has_gpus: bool = False
    has_nccl: bool = False  # True if every rank has both a GPU and NCCL.


job = _GpuSupport()


def stays_on_stream(platforms: Sequence[str]) -> bool:
    """Returns whether a program for ``platforms`` should be lowered to calls that NCCL supports.

    NCCL calls are queued on the CUDA stream, so the host does not wait for the GPU. The answer is
    the same on all ranks.
    """
    is_wanted = job.has_nccl and config.gpu_transport in ("auto", "nccl")
    return is_wanted and ("cuda" in platforms or jax.default_backend() in platforms)


def is_expected() -> bool:
    """Returns whether JAX is going to use a CUDA device in this process."""
    platforms = jax.config.values["jax_platforms"] or "cuda"
    return (
        not {"cuda", "gpu"}.isdisjoint(platforms.split(","))
        and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
        and any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13, 14))
        and _native.has_cuda_driver()
    )


def packaged_nccl() -> str:
    """Returns the path of the NCCL library that pip installed with JAX's CUDA plugin, or "".

    The dynamic loader cannot find that library by name, because its folder is on no search path.
    Like JAX's plugin, this function looks only in the first folder of the package ``nvidia.nccl``.
    """
    package = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nccl")
    if not package or not package.submodule_search_locations:
        return ""
    path = Path(next(iter(package.submodule_search_locations)), "lib/libnccl.so.2")
    return str(path) if path.exists() else ""


def visible_gpus() -> str:
    """Returns a string that is equal for the ranks of a host that see the same GPUs.

    A scheduler assigns GPUs to a task either by setting CUDA_VISIBLE_DEVICES or by denying access
    to the other device files, so the string covers both.
    """
    allowed = []
    for device in sorted(Path("/dev").glob("nvidia[0-9]*")):
        with contextlib.suppress(OSError):
            os.close(os.open(device, os.O_RDONLY))
            allowed.append(device.name)
    return f"{os.environ.get('CUDA_VISIBLE_DEVICES')} of {allowed}"
