"""Finds the line of the user's program that made a call, and the function that it called."""

import os
import sys
from types import FrameType

_LIBRARIES = {"mpijax", "mpijax_run", "jax", "contextlib", "importlib"}


def caller() -> str:
    """The innermost "file.py:line" outside mpijax and JAX."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    if frame is None:
        return "an unknown line"
    return f"{frame.f_code.co_filename.rpartition(os.sep)[2]}:{frame.f_lineno}"


def called(default: str = "") -> str:
    """The outermost public function of ours that is running within ``caller()``'s line."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (module := frame.f_globals.get("__name__", "")).partition(".")[0] in _LIBRARIES:
        name = frame.f_code.co_qualname.partition(".<locals>")[0]
        if module.startswith("mpijax.") and "._" not in f"{module}.{name}":
            default = name
        frame = frame.f_back
    return default
