"""The manual's snippets run, and the links, files and make targets that it names exist."""

import re

import pytest
from harness.launch import QUICK, ROOT, run, write_script
from harness.manual import DOCS, snippets

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.glob("*.md"))]
# test_other_libraries.py, test_recipes.py and spmd/test_manual.py run these parts of the manual.
HAVE_OWN_TESTS = [
    ("integrations.md", "JAX libraries"),
    ("integrations.md", "Tools"),
    ("sharding.md", "Global arrays"),
    ("sharding.md", "Inside shard_map"),
]


@pytest.mark.extended
def test_every_python_snippet_runs(tmp_path):
    """The snippets of a page continue one another, after the imports on the page of concepts."""
    pages = sorted(PAGES, key=lambda page: page.name != "gpu.md")  # It must run before JAX starts.
    script = f"""
        from pathlib import Path
        from harness.manual import DOCS, run_snippets, snippets

        concepts = DOCS / "index.md"
        for page in map(Path, {[str(page) for page in pages]!r}):
            blocks = [b for b in snippets(page) if (page.name, b.part) not in {HAVE_OWN_TESTS!r}]
            run_snippets(page, blocks, run_snippets(concepts, snippets(concepts)[:1]))
    """
    assert all(snippets(DOCS / name) for name in ("index.md", "tutorial.md"))
    run(2, [write_script(tmp_path, script)], **QUICK).succeeded()


def test_links_files_and_make_targets_exist():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    for page in PAGES:
        text = page.read_text()
        for link in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", text):
            assert (page.parent / link).exists(), (page, link)
        for path in re.findall(r"\b(?:examples|benchmarks|csrc|tests|mpijax)/[\w/.]+\w", text):
            assert (ROOT / path).exists(), (page, path)
        assert set(re.findall(r"(?:`|^)make ([a-z-]+)", text, re.M)) <= set(targets), page


def test_the_self_check_reports_once_and_names_misconfigurations(tmp_path):
    report = run(2, ["-m", "mpijax"], shm_dir=tmp_path / "missing").succeeded().stdout
    for topic in (
        "versions",
        "MPI",
        "ranks",
        "binding",
        "devices",
        "transport",
        "sharding",
        "allreduce",
    ):
        assert len(re.findall(rf"^{topic}:", report, re.M)) == 1
    assert re.search(r"checks: +passed", report)
    assert "--bind-to core" in report and "missing is full or missing" in report
