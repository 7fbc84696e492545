"""Tracks the calls that JAX has dispatched and may not have run yet.

A device runs one thread's programs in order, so it is enough to remember the last one. Calls from
two threads have no order that the ranks could agree on, so one thread at a time owns the queue.
"""

import logging
import threading
from typing import Any

import jax

from . import jax_internals

_log = logging.getLogger("mpijax")
_last: Any = None  # a token or an array that is ready when the last program is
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


def dispatched(marker: Any) -> None:
    global _last
    _last = marker


def finish() -> None:
    """Waits for the queued calls, and raises the error of the last one if it failed."""
    global _last
    marker = _last
    if marker is None:
        return
    try:
        marker.block_until_ready()
    except jax.errors.JaxRuntimeError:
        jax_internals.forget_tokens()
        _last = None
        raise
    if _last is marker:
        _last = None


def drain() -> None:
    """Waits for the queued calls. One that failed raises through its results, not here."""
    try:
        finish()
    except jax.errors.JaxRuntimeError as error:
        # It may have had no results, or nobody may have looked at them.
        _log.warning("An earlier call failed: %s", error)


def take_turn() -> None:
    claim()
    drain()


jax_internals.observe_jit_calls(before=take_turn, after=dispatched)
