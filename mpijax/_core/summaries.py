from .._summaries.records import Count

__all__ = ["Count"]
