"""Generates weak stubs for all the MPI names that jaxlib looks up.

The build runs ``write_stubs.py JAXLIB OUTPUT``. The definitions in abi.cc override the stubs.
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
names = sorted(runpy.run_path(str(SYMBOLS))["wanted_by"](jaxlib))
lines = ['extern "C" {', "int mpijax_unsupported(const char*);", *map(definition, names), "}"]
output.write_text("\n".join(lines) + "\n")
