"""Tracks the calls that JAX has dispatched and may not have run yet.

A device runs one thread's programs in order, but goes on after one has failed, and the next one's
calls would take the place of those that were lost. So a program waits for the last one, unless it
is sure to fail if that does. Calls from two threads have no order that the ranks could agree on, so
one thread at a time owns the queue.
"""

import contextlib
import functools
import logging
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .. import _native
from .._jax import private
from .._jax.private import CallEffect
from .._platform import cuda
from . import skipped_calls

# One entry: a program's uses, and a token or an array that is ready when the program is.
Marker = dict[frozenset[CallEffect], Any]

_LONGEST = 32

_log = logging.getLogger("mpijax")
_markers: list[Marker] = []
# Of the last program, if another may queue behind it: no results if it is known to have succeeded.
_last_results: list[weakref.ref[Any]] | None = None
_owner: threading.Thread | None = None
_handover = threading.Lock()
_closed = ""
# No result raises it, so it is kept for a point that all ranks reach alike: see ``wait_and_raise``.
_late_failure: Exception | None = None

# Gives an array for a marker of the programs that we do not see: those that are sharded.
sharded_marker: Callable[[], Any] | None = None


class OwnedByAnotherThread(RuntimeError):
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
            raise OwnedByAnotherThread(
                f"mpijax: thread {thread.name!r} cannot communicate while {_owner.name!r} does, "
                "since the order of their calls could differ between ranks. Let that thread end, "
                "or call mpijax.synchronize() in it first."
            )
        _owner = thread
    wait_and_log()
    # Another thread may have seen a failure, whose token this one still holds.
    private.forget_failed_tokens() if _native.failures() else private.forget_token()


def release() -> None:
    global _owner
    if _owner is threading.current_thread():
        _owner = None


dispatched = _markers.append


def _note_failure(uses: frozenset[CallEffect], error: Exception) -> None:
    private.forget_failed_tokens()
    skipped_calls.report(uses, error)


def _report(failure: Exception) -> None:
    """The call may have had no results, or nobody may have looked at them."""
    _log.warning("An earlier call failed: %s", failure)


def _has_succeeded(marker: Marker) -> bool:
    """If so, then so have the programs that it was queued behind. A sharded one proves nothing."""
    ((uses, array),) = marker.items()
    try:
        array.block_until_ready()
    except jax.errors.JaxRuntimeError:
        return False
    return bool(uses)


def _wait() -> Exception | None:
    """Waits for the queued calls, and gives the failure of the last one."""
    global _last_results, _late_failure
    failure = _last_results = None
    if len(_markers) > 1 and _has_succeeded(_markers[-1]):
        _markers.clear()
    while _markers:
        if failure:
            _report(failure)
        for uses, array in _markers[0].items():
            try:
                array.block_until_ready()
                failure = None
            except jax.errors.JaxRuntimeError as error:
                _note_failure(uses, failure := error)
        del _markers[:1]
    if cuda.job.has_gpus and (late := _native.take_gpu_failure()):
        skipped_calls.mark_reported(
            failure := failure or jax.errors.JaxRuntimeError(f"mpijax: {late}")
        )
        _late_failure = _late_failure or failure
    return failure


def take_late_failure() -> Exception | None:
    """The first that was found on a GPU's stream and has not been raised."""
    global _late_failure
    failure, _late_failure = _late_failure, None
    return failure


def wait_and_raise() -> None:
    """Waits for the queued calls, and raises the error of the last one, or else a late one."""
    last, late = _wait(), take_late_failure()
    if failure := last or late:
        raise failure


def wait_and_log() -> None:
    """Waits for the queued calls. If the last one failed, its error is logged."""
    if failure := _wait():
        _report(failure)


def track_sharded_programs() -> None:
    if sharded_marker and not _closed and (marker := sharded_marker()) is not None:
        dispatched({frozenset(): marker})


def wait_for_all_programs() -> None:
    """Waits for all programs, before Python itself uses MPI or a transport."""
    track_sharded_programs()
    wait_and_log()


def wait_unless_stuck() -> None:
    """After a Ctrl-C: lets the queued calls finish, unless they are stuck."""
    _native.set_interrupted(True)
    try:
        wait_for_all_programs()
    finally:
        _native.set_interrupted(False)


def wait_before_dispatch() -> None:
    """Before a program that communicates is dispatched."""
    if error := sys.exception():
        private.check_not_rerunning(error)
    if threading.current_thread() is not _owner:
        claim()
    if _markers and (failure := _wait()):
        _report(failure)


@functools.cache
def _has_one_device() -> bool:
    return jax.local_device_count() == 1


def _takes_any(inputs: Any, results: list[weakref.ref[Any]]) -> bool:
    leaves = jax.tree_util.tree_leaves(inputs)
    for result in results:
        alive = result()
        for leaf in leaves:
            if leaf is alive:
                return not isinstance(leaf, np.ndarray)  # a float0 result, which no device holds
    return False


def wait_unless_dependent(inputs: Any) -> None:
    """Like ``wait_before_dispatch``, for a program with these inputs; see ``record_results``."""
    global _last_results
    last = _last_results
    if (
        last is None
        or len(_markers) >= _LONGEST
        or threading.current_thread() is not _owner
        or sys.exception()
        or (last and not _takes_any(inputs, last))
    ):
        wait_before_dispatch()
        _native.take_has_run_here()
    _last_results = None


def record_results(results: Any) -> None:
    global _last_results
    if not _has_one_device():
        return
    if _native.take_has_run_here():  # XLA ran it on this thread, and would have raised
        _last_results = []
    else:
        leaves = jax.tree_util.tree_leaves(results)
        del leaves[4:-4]  # a few are enough to find the state among them
        _last_results = [*map(weakref.ref, leaves)] or None


def run_in_order(
    uses: frozenset[CallEffect], dispatch: Callable[[], Any], token: Callable[[], Any]
) -> Any:
    """For a program of ``jax.jit``'s."""
    wait_before_dispatch()
    try:
        if token() is None:  # JAX is about to make one on the host
            with jax.transfer_guard_host_to_device("allow"):
                results = dispatch()
        else:
            results = dispatch()
    except Exception as error:
        _note_failure(uses, error)
        raise
    dispatched({uses: token()})
    return results


def report_rejected_call(use: CallEffect, error: Exception) -> None:
    """An eager collective has raised, perhaps before it had a program."""
    if not _closed:
        with contextlib.suppress(OwnedByAnotherThread):
            claim()
            wait_and_log()
            skipped_calls.report([use], error)
