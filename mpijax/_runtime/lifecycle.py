"""Starts a rank, and ends the whole job when one rank fails."""

import atexit
import ctypes
import functools
import gc
import re
import signal
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

import jax
import jaxlib

from .. import _native
from . import communicator, mpi, placement, queue
from .mpi import MPI
from .settings import Config, config

_status = 0


def _fail(status: int, how: str, grace: float = 1.5) -> None:
    global _status
    interactive = hasattr(sys, "ps1") or sys.flags.inspect
    if _status or interactive or not config.abort_on_error or MPI.Is_finalized():
        return
    _status = status % 256 or 1
    # The rank's own clean-up comes first, but may itself wait for the others.
    _native.abort_job_after(grace, _status)
    print(f"mpijax: rank {MPI.COMM_WORLD.rank} {how}; ending the job", file=sys.stderr, flush=True)
    sys.stdout.flush()


def abort_if_failed() -> None:
    if _status:
        sys.stdout.flush()
        time.sleep(0.2)  # for ranks that are failing too to say why
        _native.abort_job(_status)


def _watch_exceptions() -> None:
    show = sys.excepthook

    def show_and_fail(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        show(kind, error, traceback)
        if issubclass(kind, KeyboardInterrupt):
            _fail(130, "was interrupted", grace=0.2)
        else:
            _fail(1, f"raised {kind.__name__}")

    sys.excepthook = show_and_fail


def _watch_exit_status() -> None:
    """Python has no hook for an uncaught SystemExit, and hides the status from atexit.

    But the interpreter then reads the exception's ``code`` with no Python frame running, which
    happens at no other time. So that attribute is wrapped, and behaves as before.
    """
    attributes = gc.get_referents(SystemExit.__dict__)[0]
    original = attributes["code"]

    def code(error: SystemExit) -> Any:
        value = original.__get__(error)
        if sys._getframe().f_back is None and value is not None and value != 0:
            status = value if isinstance(value, int) else 1
            _fail(status, f"exited with status {status}")
        return value

    attributes["code"] = property(code, original.__set__, original.__delete__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))

    def exit(status: Any = None, /) -> NoReturn:
        raise SystemExit(status)

    if sys.version_info < (3, 12):  # whose own sys.exit leaves without making the exception
        sys.exit = functools.wraps(sys.exit)(exit)


def install() -> None:
    if MPI.COMM_WORLD.size > 1:
        _watch_exceptions()
        _watch_exit_status()


def _check_jaxlib() -> None:
    """A handler that is too new for jaxlib would take the whole CPU back end down."""
    header = Path(jaxlib.__file__).parent / "include/xla/ffi/api/c_api.h"
    if not header.exists():
        return
    found = re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header.read_text())
    if tuple(map(int, found)) < _native.ffi_version():
        raise ImportError(
            f"mpijax was built for XLA's FFI {'.'.join(map(str, _native.ffi_version()))}, but "
            f"jaxlib {jaxlib.__version__} has only {'.'.join(found)}. Upgrade jax and jaxlib, or "
            "rebuild mpijax against this jaxlib."
        )


def _finish_work() -> None:
    abort_if_failed()
    queue.drain()
    for request in _native.abandon_requests():
        print(f"mpijax: rank {communicator.rank()} never waited for {request}", file=sys.stderr)
    _native.forget_gpu_routes()  # NCCL must go before CUDA does
    _native.leave()


def _before_finalize(*_: Any) -> None:
    _finish_work()
    communicator.release_all()


def start() -> None:
    """Collective."""
    mpi.check_environment()
    mpi.bind()
    install()
    atexit.register(abort_if_failed)
    _check_jaxlib()
    for platform in ("cpu", "CUDA"):  # JAX keeps the second set until a CUDA plugin loads
        for name, handler in _native.targets(cuda=platform == "CUDA").items():
            jax.ffi.register_ffi_target(name, handler, platform=platform)
    # A program that handles Ctrl-C itself may want to go on communicating.
    _native.start_watchdog(
        MPI.COMM_WORLD.rank, signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    communicator.open_world(*communicator.watched("import mpijax", placement.join_job))
    Config._change = communicator.change_setting
    atexit.register(_finish_work)
    # MPI_Finalize begins by deleting the attributes of COMM_SELF.
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=_before_finalize), True)
