"""Settings. Each is an attribute of ``mpijax.config`` and an ``MPIJAX_*`` environment variable."""

import difflib
import math
import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from .. import _native

_SWITCHES = {
    **dict.fromkeys(("1", "true", "on", "yes"), True),
    **dict.fromkeys(("0", "false", "off", "no"), False),
}
_UNITS = {"": 1, "ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_DURATION = "a number of seconds, or a time such as 90s, 5m or 2h"
_BUILD_VARIABLES = {"MPIJAX_WERROR", "MPIJAX_SANITIZE"}


def _switch(value: Any) -> bool:
    return _SWITCHES[str(value).strip().lower()]


def _count(value: Any) -> int:
    if not 0 < int(str(value)) < 2**31:
        raise ValueError
    return int(value)


def _seconds(value: Any, for_none: float) -> float:
    """Takes 90, "90s", "1.5m", "2h" and "none"."""
    if (text := str(value).strip().lower()) in ("none", "off", "never", "false"):
        return for_none
    number, unit = re.fullmatch(r"(.*?)\s*(ms|s|sec|m|min|h|)", text, re.S).groups()  # type: ignore[union-attr]
    if not float(number) >= 0:
        raise ValueError
    return float(number) * _UNITS[unit]


def _route(value: Any) -> str:
    if (value := str(value).strip().lower()) not in ("auto", "staged", "mpi", "nccl"):
        raise ValueError
    return value


def _one_route(routes: list[str]) -> str:
    forced = sorted(set(routes) - {"auto"})
    if len(forced) > 1:
        raise ValueError(
            f"mpijax: the ranks set gpu_transport to {' and '.join(forced)}; choose one"
        )
    return forced[0] if forced else "auto"


def _all_or_none(wishes: list[bool]) -> bool:
    if any(wishes) and not all(wishes):
        raise ValueError("mpijax: only some ranks use mpijax-run or MPIJAX_SHARDING=1; all must")
    return wishes[0]


def _labels(value: Any) -> tuple[int, ...]:
    return tuple(map(int, value.split(",") if isinstance(value, str) else value))


@dataclass(frozen=True)
class Setting:
    default: Any
    parse: Callable[[Any], Any] = _switch
    expected: str = "0 or 1"
    # For a setting that must be the same on all ranks: the value to use, given theirs.
    agree: Callable[[list[Any]], Any] | None = None


SETTINGS = {
    "auto_init": Setting(True),
    "check_launcher": Setting(True),
    "sharding": Setting(False, agree=_all_or_none),
    "shm": Setting(True, agree=all),
    "shm_dir": Setting("/dev/shm", os.fspath, "a directory"),
    "two_level": Setting(True, agree=all),
    "check": Setting(False, agree=any),
    "strict": Setting(False, agree=any),
    "timeout": Setting(0.0, lambda value: _seconds(value or 0, 0.0), f"{_DURATION}, or none"),
    "warn_after": Setting(300.0, lambda value: _seconds(value, math.inf), f"{_DURATION}, or none"),
    "exit_grace": Setting(
        30.0, lambda value: min(_seconds(value, math.inf), 1e9), f"{_DURATION}, or none"
    ),
    "log": Setting(False),
    "profile": Setting(False, agree=any),
    "abort_on_error": Setting(True),
    "gpu_transport": Setting("auto", _route, "auto, staged, mpi or nccl", agree=_one_route),
    "staging_bytes": Setting(8 << 20, _count, "a number of bytes below 2**31", agree=min),
    "count_limit": Setting(2**31 - 1, _count, "a number of bytes below 2**31", agree=min),
    "nodes": Setting((), _labels, "a number for each rank, such as 0,1,0,1", lambda all: all[0]),
}


def parse(name: str, value: Any, shown_as: str) -> Any:
    try:
        return SETTINGS[name].parse(value)
    except (KeyError, TypeError, ValueError):
        raise ValueError(
            f"mpijax: {shown_as} is {value!r}; set it to {SETTINGS[name].expected}"
        ) from None


# What is wrong in the environment. Start-up raises it on all ranks, so that none is left waiting.
faults: list[str] = []


def _from_environment(name: str) -> Any:
    variable = f"MPIJAX_{name.upper()}"
    try:
        if given := os.environ.get(variable, "").strip():
            return parse(name, given, variable)
    except ValueError as error:
        faults.append(str(error))
    return SETTINGS[name].default


def warn_of_unknown_variables() -> None:
    names = [name.upper() for name in SETTINGS]
    for variable in sorted(os.environ.keys() - _BUILD_VARIABLES):
        prefix, _, name = variable.partition("_")
        if prefix == "MPIJAX" and name not in names:
            close = difflib.get_close_matches(name.upper(), names, 1)
            advice = f"; did you mean MPIJAX_{close[0]}?" if close else ""
            warnings.warn(f"mpijax: {variable} is no setting, and is ignored{advice}", stacklevel=1)


class Config:
    """The settings, which start from the environment.

    Assigning one that chooses a transport or a check is collective over the world.
    """

    auto_init: bool
    check_launcher: bool
    sharding: bool
    shm: bool
    shm_dir: str
    two_level: bool
    check: bool
    strict: bool
    timeout: float
    warn_after: float
    exit_grace: float
    log: bool
    profile: bool
    abort_on_error: bool
    gpu_transport: str
    staging_bytes: int
    count_limit: int
    nodes: tuple[int, ...]

    # Set at start-up, since a change may have to be agreed over the world communicator.
    _change: ClassVar[Callable[[str, Any], None] | None] = None

    def __init__(self) -> None:
        for name in SETTINGS:
            self._store(name, _from_environment(name))

    def update(self, name: str, value: Any) -> None:
        """The same as assigning the attribute."""
        if name not in SETTINGS:
            raise AttributeError(
                f"mpijax: there is no setting {name!r}, only {', '.join(SETTINGS)}"
            )
        if name == "sharding" or (name in ("nodes", "profile") and Config._change):
            raise AttributeError(f"mpijax: {name} is read at start-up; set MPIJAX_{name.upper()}")
        (Config._change or self._store)(name, parse(name, value, f"config.{name}"))

    def __setattr__(self, name: str, value: Any) -> None:
        self.update(name, value)

    def _store(self, name: str, value: Any) -> None:
        vars(self)[name] = value
        if hasattr(_native.Settings, name):
            setattr(_native.settings(), name, value)

    def _agree(self, everyone: list[dict[str, Any]]) -> None:
        for name, setting in SETTINGS.items():
            if setting.agree:
                self._store(name, setting.agree([theirs[name] for theirs in everyone]))

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


config = Config()
