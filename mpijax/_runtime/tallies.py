"""Keeps old pickles loading, which name ``Profile`` and ``ProfileRow`` by this module."""

from .profiler import Profile, ProfileRow

__all__ = ["Profile", "ProfileRow"]
