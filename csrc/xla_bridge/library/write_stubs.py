"""Writes weak definitions of all the names that jaxlib looks up. The build runs it."""

import runpy
import sys
from pathlib import Path

SYMBOLS = Path(__file__).parents[3] / "mpijax/_xla_bridge/jaxlib_symbols.py"
WEAK = '__attribute__((weak, visibility("default")))'


def definition(name: str) -> str:
    if name.isupper():  # a constant, which is an int, a handle or a pointer
        return f"{WEAK} void* {name} = nullptr;"
    return f'{WEAK} int {name}() {{ return mpijax_unsupported("{name}"); }}'


jaxlib, output = map(Path, sys.argv[1:])
names = sorted(runpy.run_path(str(SYMBOLS))["wanted_by"](jaxlib))
lines = ['extern "C" {', "int mpijax_unsupported(const char*);", *map(definition, names), "}"]
output.write_text("\n".join(lines) + "\n")
