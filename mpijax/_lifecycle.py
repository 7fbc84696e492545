"""The life of a rank: start, fork, failure and exit, in that order.

csrc/health/shutdown.h takes over when Python has shut down.
"""

import atexit
import functools
import importlib
import multiprocessing
import os
import re
import signal
import sys
import threading
from pathlib import Path
from typing import Any, NoReturn

import jax
import jaxlib
import mpi4py

from . import _native
from ._jax import patches
from ._platform import mpi, placement, settings
from ._platform.mpi import MPI
from ._platform.settings import Config, config
from ._runtime import communicator, profiler, queue
from ._runtime.communicator import CommLike

_RANK_PID = "_MPIJAX_RANK_PID"  # in the environment, for the workers that a rank starts

_sharding: Any = None  # a sharding.Sharding, whose module is loaded only on request
_recording: profiler.Recording | None = None  # of the whole run
_has_failed = False
_is_forked = False
_has_company = False  # whether the job has other processes


# Start


def on_import() -> None:
    if _is_worker_of_a_rank():
        if mpi.has_launcher() and _RANK_PID in os.environ:
            # MPI_Init would wait for ever here, should the program go on to import mpi4py.
            mpi4py.rc.initialize = False
            queue.close("this process is a rank's worker, and cannot init() or communicate")
    elif config.auto_init and (mpi.option("initialize") is not False or mpi.is_running()):
        _start(None, "import mpijax")


def _is_worker_of_a_rank() -> bool:
    # A worker imports the main module before multiprocessing has told it about its parent.
    command = " ".join(sys.orig_argv[1:])
    is_starting = re.search(r"-c from multiprocessing\.(spawn|forkserver) import", command)
    is_worker = bool(is_starting or multiprocessing.parent_process())
    if mpi.has_launcher():  # Any child of a rank would then try to take that rank's place.
        return is_worker or os.environ.get(_RANK_PID) == str(os.getppid())
    return is_worker and _RANK_PID in os.environ


def init(comm: CommLike = None) -> None:
    """Starts mpijax, and MPI if that is not running. ``import mpijax`` normally does it.

    Collective over ``comm``, an mpi4py communicator whose ranks become ``mpijax.world()``. The
    default is ``MPI.COMM_WORLD``. Calling it again is harmless.
    """
    queue.check_open()
    if not is_initialized():
        _start(comm, "init()")
    elif comm is not None:
        queue.wait_for_all_programs()
        likeness = communicator.as_mpi4py(comm).Compare(communicator.world().mpi)
        if likeness not in (MPI.IDENT, MPI.CONGRUENT):
            raise ValueError(
                "mpijax: comm has other ranks than the world that mpijax has already started on. "
                "Set MPIJAX_AUTO_INIT=0 so that the import leaves the start to init(comm)."
            )


def is_initialized() -> bool:
    """Whether this process can communicate: ``init`` has run in it, and MPI has not ended."""
    return communicator.is_open()


def _start(comm: CommLike, what: str) -> None:
    global _sharding, _recording
    _native.set_joining(True)
    try:
        _take_over_process(what)
        mpi.check_environment(config.check_launcher)
        _check_jaxlib()
        if config.sharding:
            from ._xla_bridge import sharding

            sharding.check()
        parent = MPI.COMM_WORLD if comm is None else communicator.as_mpi4py(comm)
        _native.settings().world_rank = parent.rank
        joined = communicator.under_watchdog(what, functools.partial(placement.join_job, parent))
    finally:
        _native.set_joining(False)
    _extend_jax()
    communicator.open_world(*joined)
    Config._change = communicator.change_setting
    if config.sharding:
        _sharding = sharding.Sharding()
    if config.profile:
        _recording = profiler.Recording(communicator.world()._members)
    if communicator.rank() == 0:
        settings.warn_of_unknown_variables()
        patches.warn_if_untested()


def _take_over_process(what: str) -> None:
    """All that is done once, even if the first start fails. From here on a failure ends the job."""
    global _has_company
    if _native.settings().world_rank >= 0:
        return
    _native.start_watchdog()
    finalize, mpi4py_finalizes = communicator.under_watchdog(what, mpi.start)
    mpi.bind()
    os.environ[_RANK_PID] = str(os.getpid())
    _native.settings().world_rank, _has_company = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size > 1
    os.register_at_fork(after_in_child=_disown)
    _watch_ctrl_c()
    _watch_exit(finalize, mpi4py_finalizes)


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


def _extend_jax() -> None:
    for platform in ("cpu", "CUDA"):  # JAX keeps the second set until a CUDA plugin loads
        for name, handler in _native.targets(cuda=platform == "CUDA").items():
            jax.ffi.register_ffi_target(name, handler, platform=platform)
    patches.apply(observe_jit=queue.run_in_order)


# Fork


def _disown() -> None:
    global _is_forked
    _is_forked = True
    communicator.forget_all()
    queue.close("this process is a fork of a rank, and only the rank itself can communicate")


# Failure


def _watch_ctrl_c() -> None:
    """Lets Ctrl-C stop a call that Python is stuck in. A program's own handler is left alone."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        _native.hook_ctrl_c()


def _may_abort() -> bool:
    interactive = hasattr(sys, "ps1") or sys.flags.inspect
    return _has_company and config.abort_on_error and not interactive and not MPI.Is_finalized()


def _fail(status: int, how: str) -> None:
    global _has_failed
    if _is_forked or _may_abort():
        _has_failed = True
        _native.fail(status, how)


def exit_with(code: Any) -> None:
    """Says that an uncaught ``SystemExit(code)`` is on its way out."""
    if status := code % 256 if isinstance(code, int) else int(code is not None):
        _fail(status, f"exited with status {status}")


def _uncaught_exception() -> BaseException | None:
    """Debuggers and pytest set ``sys.last_value`` too, but not from the outermost frame."""
    traceback = getattr(sys, "last_traceback", None)
    if traceback and traceback.tb_frame.f_back is None:
        outermost = traceback.tb_frame.f_code.co_name in ("<module>", "_run_module_as_main")
        return sys.last_value if outermost else None
    return None


class _WatchedExit(SystemExit):
    """If nobody catches it, Python reads its ``code`` with no frame left running."""

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name == "code" and sys._getframe().f_back is None:
            exit_with(value)
        return value

    def __reduce__(self) -> Any:
        return SystemExit, self.args


def _watch_sys_exit() -> None:
    """Only where a rank must wait for the others before the C library gives us the status.

    That is so if mpi4py finalizes MPI, and for the shutdown of ``jax.distributed``.
    """

    @functools.wraps(sys.exit)
    def exit(status: Any = None, /) -> NoReturn:
        raise _WatchedExit() if status is None else _WatchedExit(status)

    sys.exit = exit


# Exit


def _watch_exit(finalize: bool, mpi4py_finalizes: bool) -> None:
    _native.prepare_shutdown(finalize, mpi4py_finalizes)
    if mpi4py_finalizes or config.sharding:
        _watch_sys_exit()
    # Python has no public hook for the moment before it waits for threads. The pools use this one
    # to wait for their workers, and the last to register runs first.
    try:
        for pool in ("thread", "process"):
            importlib.import_module(f"concurrent.futures.{pool}")
        threading._register_atexit(_begin_shutdown)  # type: ignore[attr-defined]
    except (AttributeError, RuntimeError):  # the second if the main thread has already ended
        atexit.register(_begin_shutdown)
    atexit.register(_finish_queue, _AfterExitHandlers())
    # MPI_Finalize begins by deleting the attributes of COMM_SELF.
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=_before_finalize), True)


def _begin_shutdown() -> None:
    error = _uncaught_exception()
    if not _is_forked:
        _native.begin_shutdown(_may_abort())
    if isinstance(error, KeyboardInterrupt):
        _fail(128 + signal.SIGINT, "was interrupted")
        queue.wait_unless_stuck()
    elif error is not None:
        _fail(1, f"raised {type(error).__name__}")


def _finish_queue(*_: Any) -> None:
    """Before JAX's own exit handlers, after which CUDA is gone."""
    if is_initialized():
        queue.wait_for_all_programs()
        if queue.take_late_failure():
            _fail(1, "may have used the results of a GPU call that failed")
        _native.keep_nccl()
    if _sharding:
        _sharding.detach()


class _AfterExitHandlers:
    """Handlers that were registered before ours run after it, and may still communicate.

    atexit keeps the arguments of all handlers until the last one has run, and then drops this.
    """

    def __del__(self) -> None:
        _leave()


def _leave() -> None:
    global _recording
    if not is_initialized():
        return
    _finish_queue()
    for request in _native.abandon_requests():
        print(f"mpijax: rank {communicator.rank()} never waited for {request}", file=sys.stderr)
    _native.leave()
    if recording := _recording:
        _recording = None
        profiler.report_at_exit(recording, communicator.side_channel, _has_failed)
    if _sharding:
        _sharding.end(_has_failed)


def _before_finalize(*_: Any) -> None:
    """For a program that calls ``MPI.Finalize()`` itself."""
    _leave()
    communicator.release_all()
    queue.close("MPI has been finalized")
    _native.wait_at_exit_barrier()
