"""The extension is built without mpi.h, so its declarations are checked against the real one."""

import subprocess
from pathlib import Path

import pytest
from harness.launch import MPIEXEC, ROOT, TESTS


def test_declarations_match_the_header():
    compiler = Path(MPIEXEC).with_name("mpicxx")
    if not compiler.exists():
        pytest.skip("this MPI was installed without its compiler wrapper and headers")
    source = TESTS / "native" / "mpi_declarations.cc"
    command = [compiler, "-std=c++20", "-fsyntax-only", f"-I{ROOT / 'csrc'}", source]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
