"""Ends the whole job when one rank fails.

Left alone, that rank would wait in MPI_Finalize for ranks that are waiting for it.
"""

import ctypes
import functools
import gc
import sys
import time
from typing import Any, NoReturn

from .. import _native
from ..config import config
from .mpi import MPI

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
