"""Makes communication safe under JAX's options ``jax_debug_nans`` and ``jax_debug_infs``.

When these checks find an invalid value in the result of a jitted function, JAX runs the function
again without ``jit`` to locate the operation. The other ranks would not repeat their calls, so
mpijax stops the second run. mpijax also turns the checks off during its own arithmetic.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from .features import Feature, disable, expect, probe_for, require

try:
    from jax._src.api import _post_hook_state
    from jax._src.api_util import InternalFloatingPointError

    # The function with which JAX's C++ fast path checks results, as a thread-local setting.
    _hook: Any = _post_hook_state
    _swap_hook, _set_hook = _hook.swap_local, _hook.set_local
    _internal_errors: tuple[type[Exception], ...] = (InternalFloatingPointError,)
except (ImportError, AttributeError) as error:
    disable(Feature.NAN_CHECKS, error)
    _hook, _internal_errors = None, ()


def _require_if_enabled() -> None:
    options: Any = jax.config
    if options.jax_debug_nans or options.jax_debug_infs:
        require(Feature.NAN_CHECKS)


def is_nan_check_error(error: BaseException) -> bool:
    """Returns whether this is the error that JAX raises internally before the second run."""
    return isinstance(error, _internal_errors)


def check_not_rerunning(handled: BaseException) -> None:
    """Raises if the exception that is being handled shows that JAX has begun the second run."""
    _require_if_enabled()
    if is_nan_check_error(handled):
        raise FloatingPointError(
            f"invalid value ({getattr(handled, 'ty', 'nan')}) in the result of a function that "
            "communicates. mpijax does not let JAX run it again to find the operation, since the "
            "other ranks would not. Look for it on one rank, or with jax.disable_jit()."
        )


@contextlib.contextmanager
def nan_checks_off() -> Iterator[None]:
    """Turns both checks off in this thread for the duration of the block.

    Leaving ``jax.debug_nans(False)`` sets this thread's fast-path hook to None, which would hide a
    global ``jax_debug_nans`` for good. So the hook is saved before the block and restored after it.
    """
    _require_if_enabled()
    if _hook is None:
        yield
        return
    before = _swap_hook(None)
    try:
        with jax.debug_nans(False), jax.debug_infs(False):
            yield
    finally:
        _set_hook(before)


@probe_for(Feature.NAN_CHECKS, needs_backend=True)
def _probe() -> None:
    """The checks must raise the error that mpijax knows, except within ``nan_checks_off``."""
    nan = np.float32("nan")
    # JAX cannot run a compiled function again without jit, so the internal error comes through.
    program = jax.jit(lambda x: -x).lower(nan).compile()

    def finds_nan() -> bool:
        try:
            program(nan)
        except _internal_errors:
            return True
        return False

    with jax.debug_nans(True):
        expect(finds_nan() and _hook.value, "the check for NaN works in another way")
        with nan_checks_off():
            expect(not finds_nan(), "the check for NaN cannot be turned off")
        expect(finds_nan(), "the check for NaN stays off")
