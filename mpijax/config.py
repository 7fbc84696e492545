"""The public import path of the settings, which ``_platform/settings.py`` implements.

Each setting is an attribute of ``mpijax.config`` and an ``MPIJAX_*`` environment variable.
"""

from ._platform.settings import SETTINGS, Config, Setting, config, parse

__all__ = ["SETTINGS", "Config", "Setting", "config", "parse"]
