"""Starting and ending programs that are written for JAX's sharding."""

import importlib.util
import json
import re

import pytest
from harness.launch import QUICK, ROOT, run, write_script

RUN = ["-m", "mpijax_run"]
PRELUDE = """\
import os, sys, time
import jax, numpy as np
from jax.experimental.multihost_utils import process_allgather
rank = jax.process_index()
"""


@pytest.mark.extended
@pytest.mark.parametrize("ranks", [None, 3])
def test_the_example(ranks):
    outcome = run(ranks, [*RUN, ROOT / "examples/sharded.py"], **QUICK).succeeded()
    count, error = re.fullmatch(r"(\d) processes, largest error (\S+)\n", outcome.stdout).groups()
    assert int(count) == (ranks or 1) and float(error) < 1e-5


def test_a_module_gets_its_arguments_sets_its_variables_and_initializes(tmp_path):
    source = """
        import os, sys
        os.environ["JAX_ENABLE_X64"] = "1"
        import jax.numpy as jnp, jax, pytest
        from jax.experimental.multihost_utils import process_allgather
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        jax.distributed.initialize()
        with pytest.raises(ValueError, match="num_processes=8, but the ranks are the processes"):
            jax.distributed.initialize("localhost:1234", 8)
        assert (__name__, sys.argv[1:], jnp.ones(1).dtype) == ("__main__", ["-m", "x"], "float64")
        assert process_allgather(jax.process_index()).tolist() == [0, 1]
        assert "MPITRAMPOLINE_LIB" not in os.environ

        class Saved: ...
        import atexit, pickle
        atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Saved()))) is Saved))
    """
    write_script(tmp_path, source, "")
    outcome = run(2, [*RUN, "-m", "job", "-m", "x"], cwd=tmp_path, log=1).succeeded()
    assert re.search(r"all-gather\(.* at a sharded program: \d+ bytes, shm", outcome.stderr)
    assert outcome.stdout.count("True") == 2


@pytest.mark.extended
@pytest.mark.parametrize(
    "fault, others, status, message",
    [
        ("1 / 0", "process_allgather(rank)", 1, "ZeroDivisionError"),
        ("raise SystemExit(3)", "time.sleep(60)", 3, "rank 1 exited with status 3"),
        ("pass", "process_allgather(rank)", 1, "but rank 1 exited without making the matching"),
    ],
)
def test_a_process_that_ends_early_ends_the_job(tmp_path, fault, others, status, message):
    source = f"""
        process_allgather(rank)
        if rank == 1:
            print(time.time())
            try:
                {fault}
            finally:
                jax.distributed.shutdown()
        else:
            {others}
    """
    outcome = run(2, [*RUN, write_script(tmp_path, source, PRELUDE)], limit=40)
    assert (outcome.status, message in outcome.stderr) == (status, True), outcome.output
    assert outcome.ended - float(outcome.stdout.split()[0]) < 7


@pytest.mark.extended
@pytest.mark.parametrize(
    "source, message",
    [
        ("rank and 1 / 0; import jax; jax.devices()", "ZeroDivisionError"),
        ("import jax; rank or jax.devices()", "in the start of JAX at job.py:3.* rank 1 exited"),
    ],
)
def test_a_process_that_ends_before_jax_starts_ends_the_job(tmp_path, source, message):
    prelude = "import os\nrank = int(os.environ.get('PMI_RANK') or os.environ['PMIX_RANK'])\n"
    outcome = run(2, [*RUN, write_script(tmp_path, source, prelude)], limit=30)
    assert outcome.status == 1 and re.search(message, outcome.stderr)


@pytest.mark.extended
@pytest.mark.parametrize(
    "source, settings, message",
    [
        ("import jax, mpijax", {}, "jax was imported before mpijax"),
        ("import mpijax", {"JAX_NUM_CPU_DEVICES": 2}, "one CPU device in each process, not 2"),
        (
            "import mpijax, jax; jax.config.update('jax_num_cpu_devices', 3); jax.numpy.ones(2)",
            {},
            "one CPU device in each process, not 3",
        ),
    ],
)
def test_a_wrong_start_is_refused(source, settings, message):
    outcome = run(None, ["-c", source], sharding=1, **settings)
    assert outcome.status == 1 and message in outcome.stderr


@pytest.mark.extended
def test_a_jaxlib_that_wants_another_symbol_is_refused(tmp_path):
    (library := tmp_path / "libjax_common.so").write_bytes(bytes(64) + b"MPIABI_Novelty\0")
    source = f"""
        import importlib.util, types
        find = importlib.util.find_spec
        newer = types.SimpleNamespace(origin="{library}")
        importlib.util.find_spec = lambda name, *a: newer if name == "jaxlib" else find(name, *a)
        import mpijax
    """
    outcome = run(None, [write_script(tmp_path, source, "")], sharding=1)
    assert outcome.status == 1 and "wants MPIABI_Novelty, which mpijax lacks" in outcome.stderr


def test_nobody_else_loads_the_bridge(tmp_path):
    source = """
        assert mpijax.allreduce(1) == 1 and not jax.distributed.is_initialized()
        assert "xla_bridge" not in open("/proc/self/maps").read()
        assert not {"mpijax._xla_bridge.sharding", "mpijax._jax.distributed"} & set(sys.modules)
    """
    run(None, [write_script(tmp_path, source)]).succeeded()


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("netket"), reason="`make test-slow` installs it")
def test_netket_finds_the_energy_that_it_does_over_gloo():
    def energies(*options):
        program = [ROOT / "benchmarks/sharded_programs.py", "--only", "SR", "minSR", "--rounds", 1]
        outcome = run(2, [*([] if options else RUN), *program, *options], limit=600).succeeded()
        return json.loads(outcome.stdout.splitlines()[-1])["energies"]

    ours = energies()
    assert len(ours) == 2 and ours == pytest.approx(energies("--gloo"), rel=1e-9)
