"""Tracks the calls that JAX has dispatched and may not have run yet.

A device runs one thread's programs in order. Calls from two threads have no order that the ranks
could agree on, so one thread at a time owns the queue.
"""

import functools
import logging
import threading
from collections import deque
from typing import Any

import jax

from . import jax_internals

_LONGEST = 64

_log = logging.getLogger("mpijax")
_markers: deque[Any] = deque()  # for each program, a token or an array that is ready when it is
_owner: threading.Thread | None = None
_handover = threading.Lock()


def claim() -> None:
    global _owner
    thread = threading.current_thread()
    if thread is _owner:
        return
    with _handover:
        if _owner and _owner.is_alive():
            raise RuntimeError(
                f"mpijax: thread {thread.name!r} cannot communicate while {_owner.name!r} does, "
                "since the order of their calls could differ between ranks. Let that thread end, "
                "or call mpijax.synchronize() in it first."
            )
        _owner = thread
    drain()
    jax_internals.forget_tokens()


def release() -> None:
    global _owner
    if _owner is threading.current_thread():
        _owner = None


dispatched = _markers.append


def _retire() -> None:
    try:
        marker = _markers.popleft()
    except IndexError:  # another thread has
        return
    try:
        marker.block_until_ready()
    except jax.errors.JaxRuntimeError:
        jax_internals.forget_tokens()
        raise
    except KeyboardInterrupt:
        _markers.appendleft(marker)
        raise


def _retire_quietly() -> None:
    try:
        _retire()
    except jax.errors.JaxRuntimeError as error:
        # It may have had no results, or nobody may have looked at them.
        _log.warning("An earlier call failed: %s", error)


def finish() -> None:
    """Waits for the queued calls, and raises the error of the last one if it failed."""
    while len(_markers) > 1:
        _retire_quietly()
    _retire()


def drain() -> None:
    """Waits for the queued calls. One that failed raises through its results, not here."""
    while _markers:
        _retire_quietly()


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


jax_internals.observe_jit_calls(before=take_turn, after=dispatched)
