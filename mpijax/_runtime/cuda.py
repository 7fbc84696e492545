"""What can be known about GPUs at import, without starting JAX or CUDA."""

import importlib.util
import os
from pathlib import Path

import jax

from .. import _native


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
