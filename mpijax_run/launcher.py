"""The code that ``mpijax-run`` shares with the ``mpijax`` package.

The code lives here because ``mpijax-run`` needs it before it may import mpijax, whose import starts
JAX and MPI. Importing this module has no side effects.
"""

import os
from collections.abc import Callable
from typing import Any

# mpijax-run calls each of these functions with the code of a SystemExit that the program has not
# caught. mpijax adds a function when it starts.
exit_callbacks: list[Callable[[Any], None]] = []


def has_launcher() -> bool:
    """Returns whether an MPI launcher started this process or one of its ancestors."""
    return any(name in os.environ for name in ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"))
