"""Has jaxlib load our library in place of an MPI. This module must not import JAX."""

import ctypes
import importlib
import importlib.util
import os
import sys
from pathlib import Path

from .. import _native
from .jaxlib_symbols import wanted_by

PATH = Path(_native.__file__).with_name("libmpijax_xla_bridge.so")

# Start-up raises it, when that can end the job.
fault = ""


def incompatibility() -> str:
    """Why the installed jaxlib cannot use our library, if it cannot."""
    jaxlib = importlib.util.find_spec("jaxlib")
    wanted = wanted_by(Path(jaxlib.origin).parent) if jaxlib and jaxlib.origin else set()
    library = ctypes.CDLL(str(PATH))
    # jaxlib would end the process at the first of these.
    lacking = sorted(name for name in wanted if not hasattr(library, name))
    if wanted and not lacking:
        return ""
    why = f"wants {', '.join(lacking[:3])}, which mpijax lacks" if wanted else "has no MPI option"
    return (
        f"this jaxlib {why}, so it cannot run sharded programs. Upgrade mpijax, or downgrade jax."
    )


def import_jaxlib() -> None:
    """jaxlib reads the variable once, as it loads. Other programs are not to inherit it."""
    global fault
    too_early = (
        "jax was imported before mpijax, which is too early for MPIJAX_SHARDING=1. Import mpijax "
        "first, or start the program with mpijax-run."
    )
    if fault := too_early if "jaxlib._jax" in sys.modules else incompatibility():
        return
    before = os.environ.get("MPITRAMPOLINE_LIB")
    os.environ["MPITRAMPOLINE_LIB"] = str(PATH)
    try:
        importlib.import_module("jax")
    finally:
        del os.environ["MPITRAMPOLINE_LIB"]
        os.environ.update({} if before is None else {"MPITRAMPOLINE_LIB": before})


def connect(backend: int) -> None:
    ctypes.CDLL(str(PATH)).mpijax_connect(ctypes.c_void_p(backend))
