"""Makes jaxlib load mpijax's bridge library in place of an MPI library.

jaxlib's "mpi" CPU collectives call MPI through MPItrampoline, which loads the library that
MPITRAMPOLINE_LIB names. The bridge library implements that interface on mpijax's transports.

This module must not import JAX at the top level, because it runs before jaxlib is loaded.
"""

import ctypes
import importlib
import importlib.util
import os
import sys
from pathlib import Path

from .. import _native
from .jaxlib_symbols import symbols_needed_by

PATH = Path(_native.__file__).with_name("libmpijax_xla_bridge.so")

# Why the bridge library could not be loaded, or "". The error is raised later, by sharding.check,
# because only after MPI has started can a failure end the whole job.
load_error = ""


def incompatibility() -> str:
    """Returns why the installed jaxlib cannot use the bridge library, or "" if it can."""
    jaxlib = importlib.util.find_spec("jaxlib")
    wanted = symbols_needed_by(Path(jaxlib.origin).parent) if jaxlib and jaxlib.origin else set()
    library = ctypes.CDLL(str(PATH))
    # Check the symbols in advance, because jaxlib ends the process at the first missing symbol.
    missing = sorted(name for name in wanted if not hasattr(library, name))
    if wanted and not missing:
        return ""
    why = f"wants {', '.join(missing[:3])}, which mpijax lacks" if wanted else "has no MPI option"
    return (
        f"this jaxlib {why}, so it cannot run sharded programs. Upgrade mpijax, or downgrade jax."
    )


def import_jaxlib() -> None:
    """Imports JAX with MPITRAMPOLINE_LIB naming the bridge library, or else sets ``load_error``.

    jaxlib reads the variable once, while it loads. The variable is restored afterwards, so that
    child processes do not inherit it.
    """
    global load_error
    too_early = (
        "jax was imported before mpijax, which is too early for MPIJAX_SHARDING=1. Import mpijax "
        "first, or start the program with mpijax-run."
    )
    if load_error := too_early if "jaxlib._jax" in sys.modules else incompatibility():
        return
    before = os.environ.get("MPITRAMPOLINE_LIB")
    os.environ["MPITRAMPOLINE_LIB"] = str(PATH)
    try:
        importlib.import_module("jax")
    finally:
        del os.environ["MPITRAMPOLINE_LIB"]
        os.environ.update({} if before is None else {"MPITRAMPOLINE_LIB": before})


def connect(backend: int) -> None:
    """Passes the bridge library the address of the extension's back end, which runs its calls."""
    ctypes.CDLL(str(PATH)).mpijax_connect(ctypes.c_void_p(backend))
