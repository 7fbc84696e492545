"""The extension is built without mpi.h, so its declarations are checked against the real one."""

import subprocess
from pathlib import Path

import pytest
from harness.launch import MPIEXEC, ROOT, TESTS


@pytest.mark.parametrize("wrapper", ["mpicxx", "mpicxx_abi"])  # the second has MPI 5's standard ABI
def test_declarations_match_the_header(wrapper):
    compiler = Path(MPIEXEC).with_name(wrapper)
    if not compiler.exists():
        pytest.skip(f"this MPI was installed without {wrapper} and its headers")
    source = TESTS / "native" / "mpi_declarations.cc"
    command = [compiler, "-std=c++20", "-fsyntax-only", f"-I{ROOT / 'csrc'}", source]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
