"""Runs one section of a page of the manual."""

import re
import types

from .asserts import showing_values
from .launch import ROOT


def _code_by_section(page):
    """Each section's snippets, on the lines that they have in the page. The opening's key is ""."""
    sections, title, inside = {"": {}}, "", False
    for number, line in enumerate(page.read_text().split("\n")):
        if line.startswith("```"):
            inside = line == "```python"
        elif inside:
            sections[title][number] = line
        elif heading := re.fullmatch(r"## (.+)", line):
            sections[title := heading[1]] = {}
    return sections


def section_titles(name):
    return [title for title in _code_by_section(ROOT / "docs" / name) if title]


def run_section(name, title):
    """Runs the snippets of the page's opening and of one section. Returns what they define."""
    page = ROOT / "docs" / name
    sections = _code_by_section(page)
    assert any(line.startswith("assert ") for line in sections[title].values()), title
    lines = sections[""] | sections[title]
    source = "\n".join(lines.get(number, "") for number in range(max(lines) + 1))
    module = types.ModuleType("manual")
    exec(compile(showing_values(source), page, "exec"), vars(module))
    return module
