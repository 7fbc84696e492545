"""Tracks the calls that JAX has dispatched and may not have run yet.

A device runs one thread's programs in order. Calls from two threads have no order that the ranks
could agree on, so one thread at a time owns the queue.
"""

import functools
import logging
import threading
from collections.abc import Callable
from typing import Any

import jax

from .. import _native
from .._jax import private

_LONGEST = 32

_log = logging.getLogger("mpijax")
_markers: list[Any] = []  # for each program, a token or an array that is ready when it is
_failures_seen = 0
_owner: threading.Thread | None = None
_handover = threading.Lock()
_closed = ""

# Gives a marker for programs that communicate without our knowing: those that are sharded.
untracked: Callable[[], Any] | None = None


class Taken(RuntimeError):
    """Another thread owns the queue."""


def close(reason: str) -> None:
    """Forgets what is queued, and refuses all later calls."""
    global _owner, _closed
    _owner, _closed = None, reason
    _markers.clear()


def check_open() -> None:
    if _closed:
        raise RuntimeError(f"mpijax: {_closed}")


def claim() -> None:
    global _owner
    thread = threading.current_thread()
    if thread is _owner:
        return
    check_open()
    with _handover:
        if _owner and _owner.is_alive():
            raise Taken(
                f"mpijax: thread {thread.name!r} cannot communicate while {_owner.name!r} does, "
                "since the order of their calls could differ between ranks. Let that thread end, "
                "or call mpijax.synchronize() in it first."
            )
        _owner = thread
    drain()
    # Another thread may have seen a failure, whose token this one still holds.
    private.forget_failed_tokens() if _native.failures() else private.forget_token()


def release() -> None:
    global _owner
    if _owner is threading.current_thread():
        _owner = None


dispatched = _markers.append


def _failure_of(marker: Any) -> Exception | None:
    try:
        marker.block_until_ready()
    except jax.errors.JaxRuntimeError as error:
        private.forget_failed_tokens()
        return error
    return None


def _report(failure: Exception | None) -> None:
    if failure:  # the call may have had no results, or nobody may have looked at them
        _log.warning("An earlier call failed: %s", failure)


def _wait() -> Exception | None:
    """Waits for the queued calls, and gives the failure of the last one."""
    global _failures_seen
    queued = _markers[:]
    if not queued:
        return None
    failure = _failure_of(queued[-1])
    del _markers[: len(queued)]
    if _failures_seen != (_failures_seen := _native.failures()):
        for marker in queued[:-1]:
            _report(_failure_of(marker))
    return failure


def finish() -> None:
    """Waits for the queued calls, and raises the error of the last one if it failed."""
    if failure := _wait():
        raise failure


def drain() -> None:
    """Waits for the queued calls. One that failed raises through its results, not here."""
    if _markers:
        _report(_wait())


def track_all() -> None:
    if untracked and not _closed and (marker := untracked()) is not None:
        dispatched(marker)


def settle() -> None:
    """Waits for all programs, before Python itself uses MPI or a transport."""
    track_all()
    drain()


def give_up() -> None:
    """After a Ctrl-C: lets the queued calls finish, unless they are stuck."""
    _native.set_interrupted(True)
    try:
        settle()
    finally:
        _native.set_interrupted(False)


def take_turn() -> None:
    """Before a call that must not overlap those that are queued."""
    claim()
    drain()


@functools.cache
def _has_one_device() -> bool:
    return jax.default_backend() == "cpu" and jax.local_device_count() == 1


def join() -> None:
    """Before a call that may queue behind the others, if it is sure to be on their device."""
    claim()
    if len(_markers) >= _LONGEST or not _has_one_device():
        drain()
