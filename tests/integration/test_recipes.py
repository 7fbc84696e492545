"""The manual's examples for Orbax, ArviZ, notebooks and mpi-pytest work as printed."""

import json
import os
import re
import shlex
import sys

import numpy as np
import pytest
from harness.jobs import on_ranks, shm
from harness.launch import IS_OPEN_MPI, MPIEXEC, QUICK, run, write_script
from harness.manual import DOCS, code_blocks, run_section, section_titles
from harness.ranks import assert_close, mpijax

pytestmark = pytest.mark.extended

PAGE, PART = "integrations.md", "Tools"
ORBAX, ARVIZ = "Checkpoints with Orbax", "Results for ArviZ"
NOTEBOOKS, TESTING = "Notebooks", "Testing on several ranks"


def blocks(title, language="python"):
    found = code_blocks(DOCS / PAGE)
    return [block.code for block in found if (block.section, block.language) == (title, language)]


def test_every_section_has_a_test():
    assert section_titles(PAGE, PART) == [ORBAX, ARVIZ, NOTEBOOKS, TESTING]


def test_a_checkpoint_resumes_on_another_number_of_ranks(tmp_path):
    source = f"""
        import json
        from harness.manual import run_section
        page = run_section({PAGE!r}, {ORBAX!r})
        mpijax.assert_replicated(page.params)
        if rank == 0:
            with open("result.json", "w") as file:
                json.dump(jax.tree.map(lambda x: x.tolist(), page.state), file)
    """
    script = write_script(tmp_path, source)
    params, walkers = np.array([0.0, 1.0]), np.arange(14.0).reshape(7, 2)
    for ranks, kept in [(3, ["2", "3"]), (2, ["5", "6"])]:
        run(ranks, [script], cwd=tmp_path, **QUICK).succeeded()
        for _ in range(3):
            walkers = 0.9 * walkers + params
            params = params - 0.1 * walkers.mean(0)
        state = json.loads((tmp_path / "result.json").read_text())
        np.testing.assert_allclose(state["params"], params, atol=1e-4)
        np.testing.assert_allclose(state["walkers"], walkers, atol=1e-4)
        assert sorted(os.listdir(tmp_path / "checkpoints")) == kept


@on_ranks(shm(2), limit=120)
def test_arviz_gets_unequal_chains_in_rank_order():
    page = run_section(PAGE, ARVIZ)
    all_draws = mpijax.gather_object(page.draws["theta"])
    if mpijax.rank() == 0:
        theta = page.data.posterior["theta"]
        assert dict(theta.sizes) == {"chain": 5, "draw": 200, "school": 3}
        assert_close(theta.values, np.concatenate(all_draws))
    else:
        assert not page.posterior["theta"].any()


def test_a_notebook_recovers_from_a_cell_that_fails_on_one_engine(tmp_path):
    # The engines are in a session of their own, so their launcher needs its own time limit.
    options = "--oversubscribe --bind-to none" if IS_OPEN_MPI else ""
    launcher = tmp_path / "mpiexec"
    launcher.write_text(f'#!/bin/sh\nexec timeout -k 5 90 {shlex.quote(MPIEXEC)} {options} "$@"\n')
    launcher.chmod(0o755)
    source = f"""
        import signal, sys
        from IPython.core.interactiveshell import InteractiveShell

        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # Exiting stops the cluster.
        shell = InteractiveShell.instance()
        *cells, stop = {blocks(NOTEBOOKS)!r}
        results = []
        for cell in cells:
            outcome = shell.run_cell(cell)
            outcome.raise_error()
            results.append(outcome.result)
        (failed,) = [result for result in results if hasattr(result, "msg_ids")]
        print("errors:", *failed.get(10, return_exceptions=True), sep="\\n")
        shell.run_cell(stop).raise_error()
    """
    outcome = run(
        None,
        [write_script(tmp_path, source, prelude="")],
        cwd=tmp_path,
        PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        IPYTHONDIR=tmp_path / "ipython",
        **QUICK,
    ).succeeded()
    errors = outcome.stdout.split("errors:")[1]
    assert re.search(r"ZeroDivisionError.*rank 1 waits in allreduce", errors, re.S), errors


FAILING = """
import mpijax
import pytest

pytestmark = pytest.mark.parallel(2)


def test_fails_on_one_rank(comm):
    if comm.rank == 0:
        mpijax.send(1, 1, comm=comm)  # never received
    assert comm.rank == 1
    int(mpijax.allreduce(1, comm=comm))


def test_gets_no_stale_message(comm):
    if comm.rank == 0:
        mpijax.send(2, 1, comm=comm)
    else:
        assert mpijax.recv(0, 0, comm=comm) == 2


def pytest_runtest_logreport(report):
    if report.when == "call" or report.failed:
        with open(f"rank{mpijax.rank()}.txt", "a") as file:
            print(report.head_line, report.outcome, file=file)
"""


def test_a_test_that_fails_on_one_rank_does_not_spoil_the_next(tmp_path):
    for block in blocks(TESTING):
        (tmp_path / block.split()[1]).write_text(block)  # The first line names the file.
    (tmp_path / "test_failing.py").write_text(FAILING)
    (tmp_path / "pytest.ini").touch()
    (command,) = blocks(TESTING, "sh")
    settings, arguments = re.fullmatch(
        r"(.*)timeout \d+ mpiexec -n 2 python (.*)\n", command
    ).groups()
    outcome = run(
        2,
        [*shlex.split(arguments), "-p", "test_failing"],
        cwd=tmp_path,
        **dict(setting.split("=") for setting in settings.split()),
        **QUICK,
    )
    assert outcome.status == pytest.ExitCode.TESTS_FAILED, outcome.output
    for rank in range(2):
        assert (tmp_path / f"rank{rank}.txt").read_text().splitlines() == [
            "test_fails_on_one_rank failed",
            "test_gets_no_stale_message passed",
            "test_mean_of_unequal_parts[nprocs=2] passed",
        ], outcome.output


def test_the_plug_in_leaves_this_suite_alone(pytestconfig):
    assert pytestconfig.pluginmanager.is_blocked("mpi-pytest")
    assert "mpi4py.MPI" not in sys.modules
