"""Starts mpijax in a process, and handles forks, failures and the exit of the process.

A rank that fails must end the whole job, because the other ranks would wait for it for ever. The
hooks in this module detect the failure, while letting Python shut down normally. At exit they run
in this order:

1. ``_begin_shutdown`` runs before Python waits for threads, and looks for an uncaught exception.
2. ``_finish_queue`` runs before JAX's exit handlers, and waits for the queued programs.
3. ``_leave_job`` runs after all exit handlers. This rank makes no mpijax call afterwards.

csrc/health/shutdown.h takes over when Python has shut down. If the program finalizes MPI itself,
``_before_finalize`` runs step 3 and the native steps at that point.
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

from mpijax_run import launcher

from . import _native
from ._jax import patches
from ._platform import mpi, placement, settings, system
from ._platform.mpi import MPI
from ._platform.settings import Config, config
from ._runtime import communicator, profiler, queue, setting_changes
from ._runtime.communicator import CommLike

# A rank stores its process id in this environment variable, so that its children know they are
# workers.
_RANK_PID = "_MPIJAX_RANK_PID"

# The sharding.Sharding of a sharded program. Other programs do not import that module.
_sharding: Any = None
_recording: profiler.Recording | None = None  # MPIJAX_PROFILE=1 records the whole run here.
_has_failed = False
_is_forked = False
_has_other_ranks = False  # True if MPI.COMM_WORLD has more than one rank.


# Start


def on_import() -> None:
    """Starts mpijax during ``import mpijax``, unless this is a worker or the user has opted out."""
    if _is_worker_of_a_rank():
        if launcher.has_launcher() and _RANK_PID in os.environ:
            # Stop a later import of mpi4py from calling MPI_Init, which would hang in a worker.
            mpi4py.rc.initialize = False
            queue.close("this process is a rank's worker, and cannot init() or communicate")
    elif config.auto_init and (mpi.option("initialize") is not False or mpi.is_running()):
        _start(None, "import mpijax")


def _is_worker_of_a_rank() -> bool:
    """Returns whether this process was started by a rank, for example by ``multiprocessing``."""
    # A spawned worker imports the main module before multiprocessing.parent_process() is set, so
    # such a worker is recognized by its command line.
    command = " ".join(sys.orig_argv[1:])
    is_starting = re.search(r"-c from multiprocessing\.(spawn|forkserver) import", command)
    is_worker = bool(is_starting or multiprocessing.parent_process())
    # Under a launcher, every child of a rank counts as a worker. The child inherits the launcher's
    # variables, so its MPI_Init would try to take the rank's place in the job.
    if launcher.has_launcher():
        return is_worker or os.environ.get(_RANK_PID) == str(os.getppid())
    return is_worker and _RANK_PID in os.environ


def init(comm: CommLike = None) -> None:
    """Starts mpijax, and starts MPI if MPI is not running yet.

    ``import mpijax`` calls this function, so most programs do not need to. To start later, or on
    only some ranks, set ``MPIJAX_AUTO_INIT=0`` and call this function yourself. Calling it again is
    harmless.

    Args:
        comm: An mpi4py intracommunicator, whose ranks become ``mpijax.world()``. The default is
            ``MPI.COMM_WORLD``.

    Raises:
        ImportError: If there is no usable MPI library, or jaxlib is too old for this build.
        ValueError: If an ``MPIJAX_*`` variable is invalid on any rank, or if mpijax has already
            started on other ranks than those of ``comm``.
        RuntimeError: If this process is a worker or a fork of a rank, or MPI has been finalized.

    Communication:
        The first call is collective over ``comm``. The ranks duplicate the communicator, and
        exchange their placements and settings. Later calls communicate nothing.

    Examples:
        >>> mpijax.init()
        >>> mpijax.is_initialized()
        True
    """
    queue.check_open()
    if not is_initialized():
        _start(comm, "init()")
    elif comm is not None:
        queue.wait_for_all_programs()
        comparison = communicator.as_mpi4py(comm).Compare(communicator.world().mpi)
        if comparison not in (MPI.IDENT, MPI.CONGRUENT):
            raise ValueError(
                "mpijax: comm has other ranks than the world that mpijax has already started on. "
                "Set MPIJAX_AUTO_INIT=0 so that the import leaves the start to init(comm)."
            )


def is_initialized() -> bool:
    """Returns whether this process can communicate.

    Returns:
        True if ``init`` has run in this process and MPI has not been finalized. False otherwise,
        and in a worker or a fork of a rank.

    Communication:
        None.

    Examples:
        >>> mpijax.is_initialized()
        True
    """
    return communicator.is_open()


def _start(comm: CommLike, what: str) -> None:
    """Does the work of ``init``. Messages about a long wait refer to the call as ``what``."""
    global _sharding, _recording
    _native.set_joining(True)
    try:
        _set_up_process(what)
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
    Config._change = setting_changes.change_setting
    if config.sharding:
        _sharding = sharding.Sharding()
    if config.profile:
        _recording = profiler.Recording(communicator.world()._members)
    if communicator.world().rank == 0:
        settings.warn_of_unknown_variables()
        patches.warn_if_untested()


def _set_up_process(what: str) -> None:
    """Starts MPI and the watchdog, and installs the hooks for forks, Ctrl-C and exit.

    These steps run once in a process, even if the first ``init`` fails later and is repeated. Once
    the hooks are installed, a failure of this rank ends the job.
    """
    global _has_other_ranks
    if _native.settings().world_rank >= 0:
        return
    _native.start_watchdog()
    finalize, mpi4py_finalizes = communicator.under_watchdog(what, mpi.start)
    mpi.bind()
    os.environ[_RANK_PID] = str(os.getpid())
    _native.settings().world_rank, _has_other_ranks = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size > 1
    os.register_at_fork(after_in_child=_after_fork_in_child)
    _watch_ctrl_c()
    _watch_exit(finalize, mpi4py_finalizes)


def _check_jaxlib() -> None:
    """Raises ImportError if the extension was built for a newer FFI than jaxlib supports.

    Registering a handler that is too new would make JAX's whole CPU back end fail.
    """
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
    """Registers the FFI handlers with XLA, and applies the patches to JAX."""
    # The CUDA handlers are always registered. JAX holds them back until a CUDA plugin loads.
    for platform in ("cpu", "CUDA"):
        for name, handler in _native.targets(cuda=platform == "CUDA").items():
            jax.ffi.register_ffi_target(name, handler, platform=platform)
    patches.apply(observe_jit=queue.run_in_order)


# Fork


def _after_fork_in_child() -> None:
    """Makes every mpijax call in a forked child raise, so that the child cannot disturb the job."""
    global _is_forked
    _is_forked = True
    communicator.forget_all()
    queue.close("this process is a fork of a rank, and only the rank itself can communicate")


# Failure


def _watch_ctrl_c() -> None:
    """Lets Ctrl-C interrupt a blocked mpijax call, unless the program handles SIGINT itself."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        _native.hook_ctrl_c()


def _may_abort() -> bool:
    """Returns whether a failure of this rank should end the whole job."""
    interactive = hasattr(sys, "ps1") or sys.flags.inspect
    return _has_other_ranks and config.abort_on_error and not interactive and not MPI.Is_finalized()


def _fail(status: int, how: str) -> None:
    """Records that this process has failed. ``how`` is a phrase such as "raised KeyError"."""
    global _has_failed
    if _is_forked or _may_abort():
        _has_failed = True
        _native.fail(status, how)


def exit_with(code: Any) -> None:
    """Records a failure if an uncaught ``SystemExit(code)`` results in a non-zero exit status."""
    if status := code % 256 if isinstance(code, int) else int(code is not None):
        _fail(status, f"exited with status {status}")


def _uncaught_exception() -> BaseException | None:
    """Returns the exception that ended the main program, or None.

    Debuggers and pytest also set ``sys.last_value``, for exceptions that they have caught. The
    traceback of such an exception does not start at the program's outermost frame.
    """
    traceback = getattr(sys, "last_traceback", None)
    if traceback and traceback.tb_frame.f_back is None:
        outermost = traceback.tb_frame.f_code.co_name in ("<module>", "_run_module_as_main")
        return sys.last_value if outermost else None
    return None


class _WatchedExit(SystemExit):
    """A ``SystemExit`` that reports its exit status if the program does not catch it.

    When the exception is not caught, the interpreter reads ``code`` while no Python frame is
    running. That distinguishes the interpreter's read from a read in an ``except`` block.
    """

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name == "code" and sys._getframe().f_back is None:
            exit_with(value)
        return value

    def __reduce__(self) -> Any:
        return SystemExit, self.args


def _watch_sys_exit() -> None:
    """Replaces ``sys.exit`` with a function that raises ``_WatchedExit``.

    On Linux the C library reports the exit status, after Python has shut down. That is too late if
    this rank waits for the other ranks earlier, which happens when mpi4py finalizes MPI and when
    ``jax.distributed`` shuts down. ``sys.exit`` is replaced only in those two cases, and on systems
    whose C library does not report the status.
    """

    @functools.wraps(sys.exit)
    def exit(status: Any = None, /) -> NoReturn:
        raise _WatchedExit() if status is None else _WatchedExit(status)

    sys.exit = exit


# Exit


def _watch_exit(finalize: bool, mpi4py_finalizes: bool) -> None:
    """Installs the exit hooks. The arguments are the results of ``mpi.start``."""
    _native.prepare_shutdown(finalize, mpi4py_finalizes)
    launcher.exit_callbacks.append(exit_with)
    if mpi4py_finalizes or config.sharding or not system.IS_LINUX:
        _watch_sys_exit()
    # _begin_shutdown must run before Python waits for threads, and only a private hook runs that
    # early. The pools of concurrent.futures use the same hook to wait for their workers. The
    # function that is registered last runs first, so import the pools before registering.
    try:
        for pool in ("thread", "process"):
            importlib.import_module(f"concurrent.futures.{pool}")
        threading._register_atexit(_begin_shutdown)  # type: ignore[attr-defined]
    # Registering raises RuntimeError if the main thread has already ended.
    except (AttributeError, RuntimeError):
        atexit.register(_begin_shutdown)
    atexit.register(_finish_queue, _AfterExitHandlers())
    _watch_finalize()


def _watch_finalize() -> None:
    """Makes mpijax shut down when the program finalizes MPI itself.

    MPI's own hook is the delete callback of an attribute of ``COMM_SELF``. MPICH turns its locks
    off before it runs that callback, while other threads may still be inside MPI. ``MPI.Finalize``
    is therefore replaced by a function that shuts mpijax down first. The callback remains for the
    calls that bypass the replacement: from compiled code, or through an earlier reference.
    """
    original = MPI.Finalize

    @functools.wraps(original)
    def finalize() -> None:
        if not _is_forked:  # A fork shares its parent's connections, and must not close them.
            _before_finalize()
            original()

    def during_finalize(*_: Any) -> None:
        _native.keep_threads_out_of_mpi()
        _before_finalize()

    sys.modules["mpi4py.MPI"].Finalize = finalize  # type: ignore[attr-defined]
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=during_finalize), True)


def _begin_shutdown() -> None:
    """Announces that this rank is shutting down, and records an uncaught exception as a failure."""
    error = _uncaught_exception()
    if not _is_forked:
        _native.begin_shutdown(_may_abort())
    if isinstance(error, KeyboardInterrupt):
        _fail(128 + signal.SIGINT, "was interrupted")
        queue.wait_unless_stuck()
    elif error is not None:
        _fail(1, f"raised {type(error).__name__}")


def _finish_queue(*_: Any) -> None:
    """Waits for the queued programs, before JAX's exit handlers shut CUDA down."""
    if is_initialized():
        queue.wait_for_all_programs()
        if queue.take_late_failure():
            _fail(1, "may have used the results of a GPU call that failed")
        _native.keep_nccl()
    if _sharding:
        _sharding.detach()


class _AfterExitHandlers:
    """Calls ``_leave_job`` after the last exit handler has run.

    Handlers that were registered before mpijax's handler run after it, and may still communicate.
    atexit keeps the arguments of all handlers alive until the last handler has run. An instance is
    passed as such an argument, so its ``__del__`` runs at that point.
    """

    def __del__(self) -> None:
        _leave_job()


def _leave_job() -> None:
    """Reports unfinished requests, tells the other ranks that this rank is done, and cleans up."""
    global _recording, _sharding
    if not is_initialized():
        return
    _finish_queue()
    for request in _native.abandon_requests():
        print(
            f"mpijax: rank {communicator.world().rank} never waited for {request}", file=sys.stderr
        )
    _native.leave()
    if recording := _recording:
        _recording = None
        profiler.report_at_exit(recording, communicator.side_channel, _has_failed)
    if sharding := _sharding:
        _sharding = None
        sharding.end()


def _before_finalize() -> None:
    """Shuts mpijax down, and waits for the other ranks to do the same. Only the first call acts."""
    _leave_job()
    communicator.release_all()
    queue.close("MPI has been finalized")
    _native.wait_at_exit_barrier()
