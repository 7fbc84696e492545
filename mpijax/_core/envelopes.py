from .._ops.envelopes import Status, Wildcard

__all__ = ["Status", "Wildcard"]
