"""Tracks which features of mpijax work on the installed version of JAX.

Some features depend on JAX's internals, which can change their behaviour and keep their names. Each
such feature has a probe: a function that tries the behaviour on a tiny program, and raises if the
behaviour is wrong. The test suite runs all probes on the tested versions of JAX. On any other
version, a probe runs when its feature is first used. If the probe fails, that feature raises
``NotImplementedError``, and the other features still work.

A probe must not communicate, because one rank may reach the first use alone.
"""

import enum
import threading
from collections.abc import Callable
from typing import NamedTuple

import jax

from .private import backends_are_initialized

OLDEST_TESTED, NEWEST_TESTED = "0.10.2", "0.12.2"


class Feature(enum.Enum):
    """A feature that depends on JAX's internals. The value is what it does, and a workaround."""

    JAX_JIT = "communicate under jax.jit", "Use mpijax.jit"
    SCAN_GRADIENT = "take the gradient of a scan that communicates", "Write it as a Python loop"
    VMAP = "communicate under vmap", "Use jax.lax.map"
    NAN_CHECKS = "communicate with jax_debug_nans or jax_debug_infs", "Turn those options off"
    SEVERAL_DEVICES = "communicate while JAX has several devices", "Give each rank one device"
    SHARDING = "run sharded programs", "Start the program without mpijax-run"


class _Probe(NamedTuple):
    run: Callable[[], None]
    needs_backend: bool


_probes: dict[Feature, _Probe] = {}
_passed: set[Feature] = set()
_failed: dict[Feature, Exception] = {}


class _ProbeThread(threading.Thread):
    """Runs one probe, and records the outcome.

    The first use of a feature may be inside a trace or a lowering. JAX keeps its trace, mesh,
    tokens and context managers for each thread, so a new thread isolates the probe from the caller.
    """

    def __init__(self, feature: Feature) -> None:
        super().__init__(name="mpijax probe", daemon=True)
        self._feature = feature

    def run(self) -> None:
        try:
            with (  # The user may have changed these options for all threads.
                jax.disable_jit(False),
                jax.transfer_guard("allow"),
                jax.numpy_dtype_promotion("standard"),
                jax.numpy_rank_promotion("allow"),
                jax.debug_nans(False),
                jax.debug_infs(False),
            ):
                _probes[self._feature].run()
        except Exception as error:
            disable(self._feature, error)
        else:
            _passed.add(self._feature)


def probe_for(
    feature: Feature, needs_backend: bool = False
) -> Callable[[Callable[[], None]], None]:
    """Returns a decorator that registers the probe of a feature.

    A probe that compiles a program sets ``needs_backend``, and is postponed until JAX has started
    its back end. A probe must not cause that start, which is collective in a sharded program.
    """

    def register(function: Callable[[], None]) -> None:
        _probes[feature] = _Probe(function, needs_backend)

    return register


def expect(condition: object, otherwise: str) -> None:
    """Fails the running probe unless the condition holds. ``otherwise`` says what has changed."""
    if not condition:
        raise RuntimeError(otherwise)


def is_probing() -> bool:
    """Returns whether the calling thread is running a probe."""
    return isinstance(threading.current_thread(), _ProbeThread)


def is_tested_version() -> bool:
    return jax.__version__ in (OLDEST_TESTED, NEWEST_TESTED)


def disable(feature: Feature, cause: Exception) -> None:
    """Makes every later use of the feature raise an error that quotes ``cause``."""
    _failed.setdefault(feature, cause)


def run_probe(feature: Feature) -> None:
    """Runs the feature's probe and waits for it, unless the outcome is already known."""
    if feature in _passed or feature in _failed:
        return
    if backends_are_initialized() or not _probes[feature].needs_backend:
        thread = _ProbeThread(feature)
        thread.start()
        thread.join()


def require(feature: Feature) -> None:
    """Raises ``NotImplementedError`` if the feature does not work on this version of JAX."""
    if is_probing():
        return
    if not is_tested_version():
        run_probe(feature)
    if cause := _failed.get(feature):
        what, instead = feature.value
        raise NotImplementedError(
            f"mpijax cannot {what} on jax {jax.__version__}, whose internals have changed "
            f"({cause}). {instead}, upgrade mpijax, or install jax {NEWEST_TESTED}."
        ) from cause
