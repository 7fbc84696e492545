"""The module path by which old pickles refer to ``Count``."""

from .._summaries.records import Count

__all__ = ["Count"]
