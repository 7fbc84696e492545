"""Finds the public functions that no test has called. This needs Python 3.12 or newer."""

import inspect
import sys

from .public_api import NAMESPACES, public_objects

_started = set()


def start_recording():
    """On a rank: records each function when it first runs, at no cost for its later calls."""
    monitoring = sys.monitoring

    def record(code, _):
        if "mpijax" in code.co_filename:
            _started.add(code)
        return monitoring.DISABLE

    monitoring.use_tool_id(monitoring.PROFILER_ID, "reach")
    monitoring.register_callback(monitoring.PROFILER_ID, monitoring.events.PY_START, record)
    monitoring.set_events(monitoring.PROFILER_ID, monitoring.events.PY_START)


def report():
    """On a rank: returns whether each public function and property has run, by name."""
    reached = {}
    for namespace in NAMESPACES:
        for name, value in public_objects(namespace):
            function = inspect.unwrap(value.fget if isinstance(value, property) else value)
            if code := getattr(function, "__code__", None):
                reached[name] = code in _started
    return reached
