"""Finds the user's source line that made a call, and the public function that the line called.

Error messages and profiles use both to identify the call.
"""

import os
import sys
from types import FrameType

_LIBRARIES = {"mpijax", "mpijax_run", "jax", "contextlib", "importlib"}


def caller() -> str:
    """Returns "file.py:line" for the innermost stack frame outside mpijax and JAX."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    if frame is None:
        return "an unknown line"
    return f"{frame.f_code.co_filename.rpartition(os.sep)[2]}:{frame.f_lineno}"


def called(default: str = "") -> str:
    """Returns the name of the public mpijax function that the line of ``caller()`` called.

    If public functions call each other, the outermost function counts. If no public function is on
    the stack below that line, the result is ``default``.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame and (module := frame.f_globals.get("__name__", "")).partition(".")[0] in _LIBRARIES:
        name = frame.f_code.co_qualname.partition(".<locals>")[0]
        if module.startswith("mpijax.") and "._" not in f"{module}.{name}":
            default = name
        frame = frame.f_back
    return default
