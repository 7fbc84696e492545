"""Writes api.md from the docstrings. Run it with `make docs`."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mpijax

MODULES = {
    "mpijax": (mpijax, mpijax.__all__),
    "mpijax.stats": (mpijax.stats, mpijax.stats.__all__),
    "mpijax.linalg": (mpijax.linalg, mpijax.linalg.__all__),
    "mpijax.random": (mpijax.random, ["item_keys", "rank_key", "shared_key"]),
    "mpijax.compat": (mpijax.compat, mpijax.compat.__all__),
}


def heading(name: str, value: Any) -> str:
    if isinstance(value, property) or (
        inspect.isclass(value) and value not in (mpijax.Comm, mpijax.Grid)
    ):
        return f"{name}({', '.join(value._fields)})" if hasattr(value, "_fields") else name
    parameters = [p for p in inspect.signature(value).parameters.values() if p.name != "self"]
    return f"{name}{inspect.Signature([p.replace(annotation=p.empty) for p in parameters])}"


def entries(name: str, value: Any, depth: int) -> Iterator[str]:
    text = re.sub("``", "`", inspect.getdoc(value) or "")
    yield f"{'#' * depth} `{heading(name, value)}`\n\n{text}"
    for member in vars(value) if inspect.isclass(value) else ():
        child = getattr(value, member)
        if not member.startswith("_") and (
            inspect.isfunction(child) or isinstance(child, property)
        ):
            yield from entries(f"{name}.{member}", child, depth + 1)


def render() -> str:
    parts = [
        "# API reference",
        "Built from the docstrings by `make docs`. `a | b` is rank 0's value, then rank 1's.",
    ]
    for title, (module, names) in MODULES.items():
        parts.append(f"## {title}")
        for name in sorted(names, key=str.lower):
            if callable(value := getattr(module, name)):
                parts += entries(name, value, 3)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(render())
