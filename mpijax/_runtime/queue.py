"""Tracks the programs that JAX has dispatched and may not have run yet, and keeps them in order.

A device runs the programs of one thread in order, but it continues after a program has failed. The
next program's calls would then be matched with the calls that the failed program skipped. So before
a program is dispatched, Python waits for the previous program. The wait is left out if the previous
program is known to have succeeded, or if the new program takes one of its results and so would fail
with it.

Calls from two threads have no order that the ranks could agree on, so only one thread at a time
owns the queue and may communicate.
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
from .._jax import nan_checks, private
from .._jax.private import CallEffect
from .._platform import cuda
from . import skipped_calls

# A marker stands for one dispatched program. It maps the program's calls to a token or an array
# that is ready when the program has finished. It is a dict of one item so that a jitted function
# can return it: the keys of a dict are static.
Marker = dict[frozenset[CallEffect], Any]

# With this many markers in the queue, the next program waits even if it would not have to.
_MAX_QUEUED = 32

_log = logging.getLogger("mpijax")
_markers: list[Marker] = []
# Some results of the last program: a program that takes one of them need not wait. The list is
# empty if the last program is known to have succeeded, and None if the next program must wait.
_last_results: list[weakref.ref[Any]] | None = None
_owner: threading.Thread | None = None
_handover = threading.Lock()
_closed = ""  # the reason why calls are no longer possible
# A failure that was found on a GPU's stream after its handler had returned. No result raises such a
# failure, so it is kept until ``wait_and_raise``, which all ranks reach at the same point.
_late_failure: Exception | None = None

# Sharded programs do not pass through the queue. In a job that has them, this function returns an
# array that is ready when all the sharded programs that were dispatched so far have finished.
sharded_marker: Callable[[], Any] | None = None


class OwnedByAnotherThread(RuntimeError):
    """A thread has tried to communicate while another thread owns the queue."""


def close(reason: str) -> None:
    """Forgets the queued programs, and makes all later calls raise an error with this reason."""
    global _owner, _closed
    _owner, _closed = None, reason
    _markers.clear()


def check_open() -> None:
    """Raises if the queue has been closed."""
    if _closed:
        raise RuntimeError(f"mpijax: {_closed}")


def claim() -> None:
    """Makes the calling thread the owner of the queue, or raises if a live thread owns it."""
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
    wait_for_all_programs()
    # JAX keeps tokens for each thread. This thread may still hold the token of a program whose
    # failure another thread has handled.
    private.forget_failed_tokens() if _native.failures() else private.forget_token()


def release() -> None:
    """Lets another thread claim the queue, if the calling thread owns it."""
    global _owner
    if _owner is threading.current_thread():
        _owner = None


# Adds the marker of a program that has just been dispatched.
dispatched = _markers.append


def _handle_failure(calls: frozenset[CallEffect], error: Exception) -> None:
    """Cleans up after a failed program, and tells the other ranks which calls it may have skipped.

    Failed programs are handled in order, and no call runs behind a failed program. So if C++ has a
    record of a failed call, the call belongs to this program.
    """
    private.forget_failed_tokens()
    skipped_calls.report(calls, error, _native.take_failed_call())


def _log_failure(failure: Exception) -> None:
    """Logs a failure that might otherwise go unseen, because no result of its program is read."""
    _log.warning("An earlier call failed: %s", failure)


def _has_succeeded(marker: Marker) -> bool:
    """Waits for this program, and returns whether it succeeded.

    Success implies that the programs queued earlier succeeded too. A sharded program, whose marker
    has no calls, does not depend on the earlier programs, so the result for it is False.
    """
    ((calls, array),) = marker.items()
    try:
        array.block_until_ready()
    except jax.errors.JaxRuntimeError:
        return False
    return bool(calls)


def _wait() -> Exception | None:
    """Waits for all queued programs. Returns the last program's error, and logs earlier errors."""
    global _last_results, _late_failure
    failure = _last_results = None
    if len(_markers) > 1 and _has_succeeded(_markers[-1]):
        _markers.clear()
    while _markers:
        if failure:
            _log_failure(failure)
        for calls, array in _markers[0].items():
            try:
                array.block_until_ready()
                failure = None
            except jax.errors.JaxRuntimeError as error:
                _handle_failure(calls, failure := error)
        del _markers[:1]
    if cuda.job.has_gpus and (late := _native.take_gpu_failure()):
        skipped_calls.mark_reported(
            failure := failure or jax.errors.JaxRuntimeError(f"mpijax: {late}")
        )
        _late_failure = _late_failure or failure
    return failure


def take_late_failure() -> Exception | None:
    """Returns and clears the first failure on a GPU's stream that has not been raised yet."""
    global _late_failure
    failure, _late_failure = _late_failure, None
    return failure


def wait_and_raise() -> None:
    """Waits for the queued programs. Raises the last program's error, or a GPU stream's failure."""
    last, late = _wait(), take_late_failure()
    if failure := last or late:
        raise failure


def wait_and_log() -> None:
    """Waits for the queued programs, and logs their errors instead of raising them."""
    if failure := _wait():
        _log_failure(failure)


def track_sharded_programs() -> None:
    """Makes the next wait include the sharded programs that have been dispatched so far."""
    if sharded_marker and not _closed and (marker := sharded_marker()) is not None:
        dispatched({frozenset(): marker})


def wait_for_all_programs() -> None:
    """Waits for queued and sharded programs. Python does this before it uses MPI or a transport."""
    track_sharded_programs()
    wait_and_log()


def wait_unless_stuck() -> None:
    """Waits for all programs, but makes a call that is stuck give up, as it does after Ctrl-C."""
    _native.set_interrupted(True)
    try:
        wait_for_all_programs()
    finally:
        _native.set_interrupted(False)


def wait_before_dispatch() -> None:
    """Claims the queue and waits until it is empty, so that a program may be dispatched."""
    if error := sys.exception():
        nan_checks.check_not_rerunning(error)
    if threading.current_thread() is not _owner:
        claim()
    if _markers and (failure := _wait()):
        _log_failure(failure)


@functools.cache
def _has_one_device() -> bool:
    return jax.local_device_count() == 1


def _takes_any(inputs: Any, results: list[weakref.ref[Any]]) -> bool:
    """Returns whether one of the results is among the inputs, as an array on the device."""
    leaves = jax.tree_util.tree_leaves(inputs)
    for result in results:
        alive = result()
        for leaf in leaves:
            if leaf is alive:
                return not isinstance(leaf, np.ndarray)  # A float0 result is a NumPy array.
    return False


def wait_unless_dependent(inputs: Any) -> None:
    """Does ``wait_before_dispatch`` for a program with these inputs, unless that is unnecessary.

    The wait is unnecessary if the last program has succeeded, or if one of its results is among the
    inputs. ``record_results`` stores both facts.
    """
    global _last_results
    last = _last_results
    if (
        last is None
        or len(_markers) >= _MAX_QUEUED
        or threading.current_thread() is not _owner
        or sys.exception()
        or (last and not _takes_any(inputs, last))
    ):
        wait_before_dispatch()
        _native.take_has_run_here()  # Clears the flag, which an earlier program may have set.
    _last_results = None


def record_results(results: Any) -> None:
    """Remembers the results of the program just dispatched, for ``wait_unless_dependent``."""
    global _last_results
    if not _has_one_device():  # Programs on different devices do not run in order.
        return
    if _native.take_has_run_here():  # XLA ran the program on this thread, without an error.
        _last_results = []
    else:
        leaves = jax.tree_util.tree_leaves(results)
        del leaves[4:-4]  # A few leaves are enough to recognize the state of a loop.
        _last_results = [*map(weakref.ref, leaves)] or None


def run_in_order(
    calls: frozenset[CallEffect], dispatch: Callable[[], Any], token: Callable[[], Any]
) -> Any:
    """Dispatches a ``jax.jit`` program through the queue. This is the ``patches.Observer``."""
    wait_before_dispatch()
    try:
        if token() is None:  # JAX is about to create a token on the host, and to transfer it.
            with jax.transfer_guard_host_to_device("allow"):
                results = dispatch()
        else:
            results = dispatch()
    except Exception as error:
        _handle_failure(calls, error)
        raise
    dispatched({calls: token()})
    return results


def report_failed_dispatch(calls: frozenset[CallEffect], error: Exception) -> Exception:
    """Reports the calls of a program that raised on JAX's fast path. Returns the error to raise.

    The fast path raises ValueError when one of our calls fails, whereas the Python path raises
    JaxRuntimeError. The user gets JaxRuntimeError from both.
    """
    # If a queued program has failed, C++'s record of a failed call belongs to that program.
    is_own = _native.has_failed_call() and not _has_failed_program()
    failed_call = _native.take_failed_call() if is_own else None
    if failed_call and isinstance(error, ValueError):
        error = jax.errors.JaxRuntimeError(str(error))
    skipped_calls.report(calls, error, failed_call)
    return error


def _has_failed_program() -> bool:
    """Waits for the queued programs that have calls, and returns whether one of them failed."""
    return not all(_has_succeeded(marker) for marker in _markers if frozenset() not in marker)


def report_rejected_call(call: CallEffect, error: Exception) -> None:
    """Reports an eager collective that has raised, perhaps before it had a program, as skipped."""
    if not _closed:
        with contextlib.suppress(OwnedByAnotherThread):
            claim()
            wait_and_log()
            skipped_calls.report([call], error)
