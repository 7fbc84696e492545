"""The manual's snippets about sharded programs need four devices."""

from harness.jobs import DEVICES, on_ranks
from harness.manual import DOCS, run_snippets, snippets


@on_ranks(DEVICES)
def test_the_snippets_run():
    concepts, page = DOCS / "index.md", DOCS / "sharding.md"
    module = run_snippets(page, snippets(page), run_snippets(concepts, snippets(concepts)[:1]))
    assert module.mesh.size == 4
