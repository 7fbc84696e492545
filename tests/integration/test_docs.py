"""The manual's code runs, and what it names exists."""

import re

from harness.launch import QUICK, ROOT, run, write_script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
HAVE_OWN_TESTS = ("neighbours.md", "recipes.md")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def test_every_python_snippet_runs_and_the_reference_is_current(tmp_path):
    """A page's snippets continue one another, after the first one of the page on operations."""
    start = blocks(ROOT / "docs/operations.md", "python")[0]
    pages = [page for page in PAGES if page.name not in HAVE_OWN_TESTS]
    pages.sort(key=lambda page: page.name != "gpu.md")  # before JAX starts
    sources = {str(page): start + "".join(blocks(page, "python")) for page in pages}
    script = f"""
        import pathlib, runpy
        for name, source in {sources!r}.items():
            exec(compile(source, name, "exec"), {{}})
        reference = runpy.run_path("{ROOT}/docs/build_api.py")["render"]()
        assert reference == pathlib.Path("{ROOT}/docs/api.md").read_text(), "run `make docs`"
    """
    run(2, [write_script(tmp_path, script)], **QUICK).succeeded()


def test_links_files_and_make_targets_exist():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    for page in PAGES:
        text = page.read_text()
        for link in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", text):
            assert (page.parent / link).exists(), (page, link)
        for path in re.findall(r"\b(?:examples|benchmarks|csrc|tests)/[\w/.]+\w", text):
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
