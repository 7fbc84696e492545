"""The module path by which old pickles refer to ``Status`` and ``Wildcard``."""

from .._ops.envelopes import Status, Wildcard

__all__ = ["Status", "Wildcard"]
