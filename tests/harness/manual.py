"""Finds the code blocks of the manual, and runs the Python snippets.

A page is divided into parts by its ``##`` headings, and a part into sections by its ``###``
headings. The text between a part's heading and its first section is the part's introduction.
"""

import re
import types
from typing import NamedTuple

from .asserts import showing_values
from .launch import ROOT

DOCS = ROOT / "docs"


class Block(NamedTuple):
    """A fenced code block. ``section`` is "" for a block in the introduction of a part."""

    part: str
    section: str
    language: str
    line: int  # the number of lines in the page before the code
    code: str


def code_blocks(page):
    """Yields the code blocks of the page at this path, in order."""
    text, part, section = page.read_text(), "", ""
    heading_or_block = r"^(#{2,3}) ([^\n]+)$|^```(\w*)\n(.*?)^```"
    for match in re.finditer(heading_or_block, text, re.S | re.M):
        level, title, language, code = match.groups()
        if level == "##":
            part, section = title, ""
        elif level == "###":
            section = title
        else:
            yield Block(part, section, language, text.count("\n", 0, match.start(4)), code)


def snippets(page):
    return [block for block in code_blocks(page) if block.language == "python"]


def section_titles(name, part):
    """Returns the titles of the sections that have snippets, in one part of a page."""
    titles = [block.section for block in snippets(DOCS / name) if block.part == part]
    return [title for title in dict.fromkeys(titles) if title]


def run_snippets(page, blocks, module=None):
    """Runs snippets of a page in ``module``, or in a new module, and returns the module.

    The code keeps its line numbers, so that a traceback points into the page.
    """
    module = module or types.ModuleType("manual")
    for block in blocks:
        exec(compile(showing_values("\n" * block.line + block.code), page, "exec"), vars(module))
    return module


def run_section(name, title):
    """Runs one section, after the introduction of its part. Returns what the snippets define."""
    blocks = snippets(DOCS / name)
    section = [block for block in blocks if block.section == title]
    assert any(re.search(r"^assert ", block.code, re.M) for block in section), title
    introduction = [b for b in blocks if b.part == section[0].part and not b.section]
    return run_snippets(DOCS / name, introduction + section)
