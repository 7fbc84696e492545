"""The module by which older pickles name the profile's classes. Nothing else imports it."""

from .profiler import Profile, ProfileRow

__all__ = ["Profile", "ProfileRow"]
