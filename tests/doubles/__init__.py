"""Stand-ins for a GPU, NCCL and a CUDA-aware MPI, under which mpijax's CUDA handlers run."""

import ctypes
import hashlib
import importlib.machinery
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from harness.launch import ROOT

HERE = Path(__file__).parent
_driver = None


def build():
    """Compiles the doubles for this environment, once, and gives their folder."""
    sources = sorted(HERE.glob("*.cc")) + [HERE / "device.h", ROOT / "csrc/mpi/api.h"]
    digest = hashlib.sha256(sys.prefix.encode() + b"".join(s.read_bytes() for s in sources))
    folder = ROOT / "build" / f"doubles-{digest.hexdigest()[:12]}"
    headers = Path(importlib.util.find_spec("jaxlib").origin).parent / "include"
    folder.mkdir(parents=True, exist_ok=True)
    for source, name in [
        ("driver.cc", "libcuda.so.1"),
        ("aware_mpi.cc", "libaware.so"),
        ("nccl.cc", "libnccl.so.2"),
    ]:
        if not (folder / name).exists():
            made = folder / f"{name}.{os.getpid()}"
            options = [
                "-std=c++20",
                "-shared",
                "-fPIC",
                f"-Wl,-soname,{name}",
                f"-I{ROOT / 'csrc'}",
            ]
            command = ["c++", *options, "-isystem", headers, HERE / source, "-o", made]
            subprocess.run(command, check=True, timeout=300)
            made.rename(folder / name)  # several ranks may be building it
    return folder


def knob(name):
    """A setting or a counter of the doubles, with a ``value``."""
    return _driver.fake_knob(name.encode()).contents


def install(features):
    """On a rank, before mpijax is imported: makes JAX's CPU calls go to the CUDA handlers."""
    global _driver
    import jax
    from mpi4py import MPI

    def load(name):
        return ctypes.CDLL(build() / name, ctypes.RTLD_GLOBAL)

    rank = MPI.COMM_WORLD.rank
    _driver = load("libcuda.so.1")
    _driver.fake_knob.restype = ctypes.POINTER(ctypes.c_long)
    _driver.fake_wrap.restype = ctypes.CFUNCTYPE(None)
    knob("mpi lies").value, knob("unified").value = "lying" in features, "unified" in features
    knob("gpus").value, knob("gpu").value = 4, 0 if "shared" in features else rank
    if "aware" in features:
        load("libaware.so").fake_set_mpi(os.fsencode(MPI.__file__))
    os.environ["FAKE_NCCL_FOLDER"] = str(build())
    if "nccl" in features:
        load("libnccl.so.2")
    if "mixed" in features and rank == 1:
        return

    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    register = jax.ffi.register_ffi_target

    def register_for_cpu(name, handler, platform):
        if platform == "CUDA":
            wrapped = _driver.fake_wrap(ctypes.c_void_p(pointer(handler, None)))
            register(name, jax.ffi.pycapsule(wrapped), "cpu")

    # For the time of the import, this rank seems to have JAX's CUDA plugin.
    plugin = importlib.util.module_from_spec(
        importlib.machinery.ModuleSpec("jax_cuda13_plugin", None)
    )
    jax.ffi.register_ffi_target, sys.modules[plugin.__name__] = register_for_cpu, plugin
    jax.config.update("jax_platforms", "cuda")
    importlib.import_module("mpijax")
    jax.config.update("jax_platforms", "cpu")
    jax.ffi.register_ffi_target = register
    del sys.modules[plugin.__name__]
