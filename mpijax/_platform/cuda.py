"""What can be known about GPUs at import, without starting JAX or CUDA."""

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
class _Job:
    has_gpus: bool = False  # on this rank
    has_nccl: bool = False  # and GPUs, on all ranks


job = _Job()


def stays_on_stream(platforms: Sequence[str]) -> bool:
    """Whether a program for these platforms is to use only calls that NCCL has. All ranks agree."""
    is_wanted = job.has_nccl and config.gpu_transport in ("auto", "nccl")
    return is_wanted and ("cuda" in platforms or jax.default_backend() in platforms)


def is_expected() -> bool:
    """Whether JAX is set to run on a CUDA device in this process."""
    platforms = jax.config.values["jax_platforms"] or "cuda"
    return (
        not {"cuda", "gpu"}.isdisjoint(platforms.split(","))
        and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
        and any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13, 14))
        and _native.has_cuda_driver()
    )


def packaged_nccl() -> str:
    """The NCCL that came from PyPI with JAX's CUDA plugin, which is on no library path."""
    nvidia = importlib.util.find_spec("nvidia")
    folders = (nvidia and nvidia.submodule_search_locations) or []
    paths = (Path(folder, "nccl/lib/libnccl.so.2") for folder in folders)
    return next((str(path) for path in paths if path.exists()), "")


def visible_gpus() -> str:
    """The same for the ranks of a host that see the same GPUs.

    A scheduler gives a task its own by CUDA_VISIBLE_DEVICES, or by refusing it the other devices.
    """
    allowed = []
    for device in sorted(Path("/dev").glob("nvidia[0-9]*")):
        with contextlib.suppress(OSError):
            os.close(os.open(device, os.O_RDONLY))
            allowed.append(device.name)
    return f"{os.environ.get('CUDA_VISIBLE_DEVICES')} of {allowed}"
