"""Settings. Each is an attribute of ``mpijax.config`` and an ``MPIJAX_*`` environment variable."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from .. import _native

_SWITCHES = {
    **dict.fromkeys(("1", "true", "on", "yes"), True),
    **dict.fromkeys(("0", "false", "off", "no"), False),
}


def _switch(value: Any) -> bool:
    return _SWITCHES[str(value).lower()]


def _count(value: Any) -> int:
    if not 0 < int(str(value)) < 2**31:
        raise ValueError
    return int(value)


def _seconds(value: Any) -> float:
    if not float(value) >= 0:
        raise ValueError
    return float(value)


def _route(value: Any) -> str:
    if value not in ("auto", "staged", "mpi", "nccl"):
        raise ValueError
    return value


def _one_route(routes: list[str]) -> str:
    forced = sorted(set(routes) - {"auto"})
    if len(forced) > 1:
        raise ValueError(
            f"mpijax: the ranks set gpu_transport to {' and '.join(forced)}; choose one"
        )
    return forced[0] if forced else "auto"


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
    "shm": Setting(True, agree=all),
    "shm_dir": Setting("/dev/shm", os.fspath, "a directory"),
    "two_level": Setting(True, agree=all),
    "check": Setting(False, agree=any),
    "timeout": Setting(
        0.0, lambda value: _seconds(value or 0), "a number of seconds, or 0 for none"
    ),
    "warn_after": Setting(300.0, _seconds, "a number of seconds"),
    "log": Setting(False),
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


class Config:
    """The settings, which start from the environment.

    Assigning one that chooses a transport or a check is collective over the world.
    """

    shm: bool
    shm_dir: str
    two_level: bool
    check: bool
    timeout: float
    warn_after: float
    log: bool
    abort_on_error: bool
    gpu_transport: str
    staging_bytes: int
    count_limit: int
    nodes: tuple[int, ...]

    # Set at start-up, since a change may have to be agreed over the world communicator.
    _change: ClassVar[Callable[[str, Any], None]]

    def __init__(self) -> None:
        for name, setting in SETTINGS.items():
            variable = f"MPIJAX_{name.upper()}"
            given = os.environ.get(variable)
            self._store(name, parse(name, given, variable) if given else setting.default)

    def update(self, name: str, value: Any) -> None:
        """The same as assigning the attribute."""
        if name not in SETTINGS:
            raise AttributeError(
                f"mpijax: there is no setting {name!r}, only {', '.join(SETTINGS)}"
            )
        if name == "nodes":
            raise AttributeError("mpijax: nodes is read at import; set MPIJAX_NODES")
        Config._change(name, parse(name, value, f"config.{name}"))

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
