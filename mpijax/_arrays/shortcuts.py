"""Lets a reduction of a large array try a cheaper formula first.

The formulas that are right for any values take more passes over the data than the usual formulas
do. On a CPU, the passes cost more than a branch. On a GPU, a branch would make the host wait.
"""

from collections.abc import Callable

from jax import Array, lax

# For fewer entries, the passes take less time than it would take to compile the second formula.
_MIN_ENTRIES = 8192


def with_shortcut(
    entries: int, shortcut: Callable[[], tuple[Array, Array]], general: Callable[[], Array]
) -> Array:
    """Returns ``general()``, or on a CPU the result of ``shortcut`` if that result is accurate.

    ``shortcut`` returns its result, and booleans that are all True if the result is accurate.
    """

    def on_cpu() -> Array:
        result, is_accurate = shortcut()
        return lax.cond(is_accurate.all(), lambda: result, general)

    if entries < _MIN_ENTRIES:
        return general()
    return lax.platform_dependent(cpu=on_cpu, default=general)
