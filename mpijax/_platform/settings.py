"""Defines the settings, parses their values, and says how the ranks agree on them.

Each setting is both an attribute of ``mpijax.config`` and an ``MPIJAX_*`` environment variable.
"""

import difflib
import math
import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from .. import _native
from . import system

_SWITCHES = {
    **dict.fromkeys(("1", "true", "on", "yes"), True),
    **dict.fromkeys(("0", "false", "off", "no"), False),
}
_UNITS = {"": 1, "ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_DURATION = "a number of seconds, or a time such as 90s, 5m or 2h"
# The build reads these variables, so they do not cause a warning about unknown settings.
_BUILD_VARIABLES = {"MPIJAX_WERROR", "MPIJAX_SANITIZE", "MPIJAX_POSIX"}


def _switch(value: Any) -> bool:
    return _SWITCHES[str(value).strip().lower()]


def _count(value: Any) -> int:
    if not 0 < int(str(value)) < 2**31:
        raise ValueError
    return int(value)


def _seconds(value: Any, for_none: float) -> float:
    """Parses a duration such as 90, "90s", "1.5m" or "2h". Returns ``for_none`` for "none"."""
    if (text := str(value).strip().lower()) in ("none", "off", "never", "false"):
        return for_none
    number, unit = re.fullmatch(r"(.*?)\s*(ms|s|sec|m|min|h|)", text, re.S).groups()  # type: ignore[union-attr]
    if not float(number) >= 0:
        raise ValueError
    return float(number) * _UNITS[unit]


def _gpu_transport(value: Any) -> str:
    if (value := str(value).strip().lower()) not in ("auto", "staged", "mpi", "nccl"):
        raise ValueError
    return value


def _agree_on_gpu_transport(choices: list[str]) -> str:
    """Returns the transport that some ranks have chosen, or "auto" if no rank has chosen."""
    forced = sorted(set(choices) - {"auto"})
    if len(forced) > 1:
        raise ValueError(
            f"mpijax: the ranks set gpu_transport to {' and '.join(forced)}; choose one transport "
            "for all ranks"
        )
    return forced[0] if forced else "auto"


def _all_or_none(choices: list[bool]) -> bool:
    if any(choices) and not all(choices):
        raise ValueError("mpijax: only some ranks use mpijax-run or MPIJAX_SHARDING=1; all must")
    return choices[0]


def _labels(value: Any) -> tuple[int, ...]:
    return tuple(map(int, value.split(",") if isinstance(value, str) else value))


@dataclass(frozen=True)
class Setting:
    """The definition of one setting.

    Attributes:
        default: The value if the environment variable is not set.
        parse: Converts a string or a Python value to the setting's type, or raises.
        expected: Describes the valid values in error messages.
        agree: For a setting that must be equal on all ranks, computes the value to use from the
            list of all ranks' values. None if the ranks may differ.
    """

    default: Any
    parse: Callable[[Any], Any] = _switch
    expected: str = "0 or 1"
    agree: Callable[[list[Any]], Any] | None = None


SETTINGS = {
    "auto_init": Setting(True),
    "check_launcher": Setting(True),
    "sharding": Setting(False, agree=_all_or_none),
    "shm": Setting(True, agree=all),
    "shm_dir": Setting(system.shared_memory_folder(), os.fspath, "a directory"),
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
    "gpu_transport": Setting(
        "auto", _gpu_transport, "auto, staged, mpi or nccl", agree=_agree_on_gpu_transport
    ),
    "staging_bytes": Setting(8 << 20, _count, "a number of bytes below 2**31", agree=min),
    "count_limit": Setting(2**31 - 1, _count, "a number of bytes below 2**31", agree=min),
    "nodes": Setting((), _labels, "a number for each rank, such as 0,1,0,1", lambda all: all[0]),
}


def parse(name: str, value: Any, shown_as: str) -> Any:
    """Parses a value of the setting ``name``. An error message calls the setting ``shown_as``."""
    try:
        return SETTINGS[name].parse(value)
    except (KeyError, TypeError, ValueError):
        raise ValueError(
            f"mpijax: {shown_as} is {value!r}; set it to {SETTINGS[name].expected}"
        ) from None


# The error messages for invalid MPIJAX_* variables. Start-up raises these errors on all ranks,
# because a rank that raised alone during the import would leave the other ranks waiting.
environment_errors: list[str] = []


def _from_environment(name: str) -> Any:
    variable = f"MPIJAX_{name.upper()}"
    try:
        if given := os.environ.get(variable, "").strip():
            return parse(name, given, variable)
    except ValueError as error:
        environment_errors.append(str(error))
    return SETTINGS[name].default


def warn_of_unknown_variables() -> None:
    """Warns about each ``MPIJAX_*`` variable that is not a setting, which is usually a typo."""
    names = [name.upper() for name in SETTINGS]
    for variable in sorted(os.environ.keys() - _BUILD_VARIABLES):
        prefix, _, name = variable.partition("_")
        if prefix == "MPIJAX" and name not in names:
            close = difflib.get_close_matches(name.upper(), names, 1)
            advice = f"; did you mean MPIJAX_{close[0]}?" if close else ""
            warnings.warn(f"mpijax: {variable} is no setting, and is ignored{advice}", stacklevel=1)


class Config:
    """The settings of mpijax. The only instance is ``mpijax.config``.

    Each setting starts from an environment variable, such as ``MPIJAX_TIMEOUT`` for ``timeout``. A
    time is a number of seconds, a string such as "90s", "5m" or "2h", or "none".

    The settings marked "collective" must be equal on all ranks. Once mpijax has started, all ranks
    of the world must assign such a setting together, outside any JAX transformation.

    Attributes:
        auto_init: Whether ``import mpijax`` calls ``init()``. The default is True.
        check_launcher: Whether start-up fails if the launcher started several processes but MPI
            sees only one. The default is True.
        sharding: Whether the ranks are the processes of a sharded JAX program, as under
            ``mpijax-run``. The default is False. It is read at import only, and ranks may not
            differ.
        shm: Whether the ranks of a node communicate through shared memory. The default is True.
            Collective; False if any rank sets False.
        shm_dir: The directory in which shared memory is created. The default is "/dev/shm" on
            Linux, and the directory for temporary files on macOS.
        two_level: Whether a collective across nodes first combines the data within each node. The
            default is True. Collective; False if any rank sets False.
        check: Whether calls that go through MPI are also compared between the ranks, which costs
            one more round for each call. The default is False. Collective; True if any rank sets
            True.
        strict: Like ``check``, and also compares source lines and replicated values. The default is
            False. Collective; True if any rank sets True.
        timeout: The time after which a wait is an error. The default, 0, means no limit.
        warn_after: The time after which a wait is reported once. The default is 300 seconds.
        exit_grace: The longest time that ranks get to shut down after a failure. The default is 30
            seconds.
        log: Whether each operation is printed with its rank, bytes, transport and time. The default
            is False.
        profile: Whether a profile of the whole run is printed at exit. The default is False. It is
            read at start-up only, and is True if any rank sets True.
        abort_on_error: Whether the job ends when one rank fails. The default is True.
        gpu_transport: How GPU arrays travel: "auto" (the default), "staged", "mpi" or "nccl".
            Collective; ranks that set "auto" follow the other ranks, which may not differ.
        staging_bytes: The size of each of the four pinned buffers of the "staged" GPU transport.
            The default is 8 MiB. Collective; the lowest value is used.
        count_limit: The largest number of bytes that one MPI count stands for. The default is
            ``2**31 - 1``, and tests lower it. Collective; the lowest value is used.
        nodes: A node number for each rank, with which tests simulate several nodes. The default is
            empty. It is read at start-up only, and rank 0's value is used.

    Examples:
        >>> before = mpijax.config.warn_after
        >>> mpijax.config.warn_after = "2m"
        >>> mpijax.config.warn_after
        120.0
        >>> mpijax.config.warn_after = before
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

    # Start-up sets this hook to the function that applies a change. The function is in a higher
    # layer, because a change may have to be agreed over the world communicator.
    _change: ClassVar[Callable[[str, Any], None] | None] = None

    def __init__(self) -> None:
        for name in SETTINGS:
            self._store(name, _from_environment(name))

    def update(self, name: str, value: Any) -> None:
        """Changes a setting, exactly as assigning the attribute does.

        Args:
            name: The name of the setting, such as "timeout".
            value: The new value, or a string in the format of the environment variable.

        Raises:
            AttributeError: If there is no such setting, or if the setting can no longer change.
            ValueError: If the value is not valid for the setting.

        Communication:
            For a setting that is marked "collective", an allgather of the value between two
            barriers, over the world. None for other settings, and none before mpijax has started.
        """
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
        """Stores a parsed value here, and in the extension if the C++ code reads the setting."""
        vars(self)[name] = value
        if hasattr(_native.Settings, name):
            setattr(_native.settings(), name, value)

    def _agree(self, everyone: list[dict[str, Any]]) -> None:
        """Applies each setting's ``agree`` rule, given the settings of every rank."""
        for name, setting in SETTINGS.items():
            if setting.agree:
                self._store(name, setting.agree([theirs[name] for theirs in everyone]))

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


config = Config()
