"""Generates weak stubs for all the MPI symbols that jaxlib looks up.

jaxlib resolves every symbol of MPItrampoline's ABI when it loads, but abi.cc implements only the
few that XLA calls, and those override the stubs. The build runs
``write_stubs.py JAXLIB_DIR OUTPUT``.
"""

import runpy
import sys
from pathlib import Path

SYMBOLS = Path(__file__).parents[3] / "mpijax/_xla_bridge/jaxlib_symbols.py"
WEAK = '__attribute__((weak, visibility("default")))'


def definition(name: str) -> str:
    if name.isupper():  # A constant. A pointer is wide enough for an int or a handle too.
        return f"{WEAK} void* {name} = nullptr;"
    return f'{WEAK} int {name}() {{ return mpijax_unsupported("{name}"); }}'


jaxlib, output = map(Path, sys.argv[1:])
names = sorted(runpy.run_path(str(SYMBOLS))["symbols_needed_by"](jaxlib))
lines = ['extern "C" {', "int mpijax_unsupported(const char*);", *map(definition, names), "}"]
output.write_text("\n".join(lines) + "\n")
