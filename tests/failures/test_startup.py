"""What the import does, and the ways to start without it."""

import os
import re

import pytest
from harness.jobs import on_ranks, shm
from harness.launch import IS_OPEN_MPI, run, write_script


def test_without_a_launcher_there_is_one_rank(tmp_path):
    script = "print(rank, mpijax.size(), mpijax.local_rank(), mpijax.allreduce(2.0))"
    assert run(None, [write_script(tmp_path, script)]).succeeded().stdout == "0 1 0 2.0\n"


@pytest.mark.extended
def test_without_mpi_the_error_says_what_to_install(tmp_path):
    outcome = run(None, ["-c", "import mpijax"], MPI4PY_LIBMPI=tmp_path / "missing.so")
    assert outcome.status == 1
    assert "ImportError: mpijax found no MPI library" in outcome.stderr
    assert "pip install mpich" in outcome.stderr and "check or set MPI4PY_LIBMPI" in outcome.stderr


@pytest.mark.extended
@pytest.mark.parametrize("shm, route", [((1, 1), "shm"), ((0, 0), "mpi"), ((1, 0), "mpi")])
def test_the_ranks_agree_on_a_transport(tmp_path, shm, route):
    script = f"""
        import os
        from mpi4py import MPI
        os.environ["MPIJAX_SHM"] = str({shm}[MPI.COMM_WORLD.rank])
        import mpijax
        assert mpijax.world().transport == "{route}"
        assert mpijax.local_rank() == mpijax.rank()
        assert mpijax.allreduce(1) == 2
    """
    run(2, [write_script(tmp_path, script, prelude="")]).succeeded()


@pytest.mark.extended
@pytest.mark.parametrize("ending", ["", "MPI.Finalize()"])
def test_queued_work_finishes_before_mpi_does(tmp_path, ending):
    script = f"""
        @jax.jit
        def f(matrix):
            matrix = jax.lax.fori_loop(0, 60 * rank, lambda _, m: jnp.cos(m @ m), matrix)
            return mpijax.allreduce(1 + 0 * matrix[0, 0])

        total = f(jnp.ones((500, 500)))
        if rank == 0:
            print(total)
        {ending}
    """
    assert run(2, [write_script(tmp_path, script)], shm=0).succeeded().stdout == "2.0\n"


@pytest.mark.extended
def test_an_mpi_error_becomes_an_exception(tmp_path):
    script = """
        try:
            mpijax.bcast(np.ones(2 if rank else 8))
        except jax.errors.JaxRuntimeError as error:
            print(error)
    """
    assert "MPI_Bcast failed" in run(2, [write_script(tmp_path, script)], shm=0).succeeded().stdout


@pytest.mark.extended
def test_reducing_a_donated_gibibyte_needs_no_copy(tmp_path):
    script = """
        import resource
        x = jax.jit(lambda: jnp.ones(2**28))().block_until_ready()
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        x = jax.jit(mpijax.allreduce, donate_argnums=0)(x).block_until_ready()
        added = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
        assert added < 64 * 1024, f"{added} KiB"
        assert np.asarray(x).min() == np.asarray(x).max() == 2
    """
    run(2, [write_script(tmp_path, script)]).succeeded()


@pytest.mark.extended
@pytest.mark.parametrize(
    "settings, before, message",
    [
        ({"shm": "perhaps"}, "", "MPIJAX_SHM is 'perhaps'; set it to 0 or 1"),
        ({"MPI4PY_RC_THREAD_LEVEL": "funneled"}, "", "thread level is too low"),
        # What each process sees when the other MPI's launcher starts two of them.
        ({"PMI_SIZE" if IS_OPEN_MPI else "OMPI_COMM_WORLD_SIZE": 2}, "", "MPIJAX_CHECK_LAUNCHER=0"),
        ({}, "import jax, jaxlib; jaxlib.__file__ = 'old/x'", "Upgrade jax and jaxlib"),
    ],
)
def test_a_bad_environment_gets_one_clear_message(tmp_path, settings, before, message):
    (header := tmp_path / "old/include/xla/ffi/api/c_api.h").parent.mkdir(parents=True)
    header.write_text("#define XLA_FFI_API_MAJOR 0\n#define XLA_FFI_API_MINOR 1\n")
    outcome = run(None, ["-c", f"{before}\nimport mpijax"], cwd=tmp_path, **settings)
    assert outcome.status == 1
    assert message in outcome.stderr.splitlines()[-1]


@pytest.mark.extended
@pytest.mark.parametrize(
    "before, settings",
    [("import mpi4py; mpi4py.rc.initialize = False", {}), ("", {"auto_init": 0})],
)
def test_the_import_may_touch_nothing_and_init_follow(tmp_path, before, settings):
    source = f"""
        {before}
        import atexit, os, signal, sys, jax, pytest
        from jax.interpreters.batching import fancy_primitive_batchers as rules

        at_exit, register = [], atexit.register

        def spy(function, *args):
            if "mpijax" in str(function.__module__):
                at_exit.append(function)
            return register(function, *args)

        atexit.register = spy

        def hooks():
            cond = rules[jax.lax.cond_p]
            return sys.exit, sys.excepthook, signal.getsignal(2), len(at_exit), cond

        def threads():
            return len(os.listdir("/proc/self/task"))

        before = hooks(), threads(), hash(str(os.environ))
        import mpijax
        mpijax.config.timeout = "1m"
        total = mpijax.jit(mpijax.grad(mpijax.sum, replicated=True))
        assert (hooks(), threads(), hash(str(os.environ))) == before
        assert "mpi4py.MPI" not in sys.modules and not mpijax.is_initialized()
        for call in (mpijax.rank, mpijax.world, mpijax.barrier, lambda: total(1.0)):
            with pytest.raises(RuntimeError, match=r"call mpijax.init\\(\\) first"):
                call()
        mpijax.init(), mpijax.init()
        assert (mpijax.is_initialized(), total(1.0), mpijax.config.timeout) == (True, 2, 60)
        assert hooks()[1:3] == before[0][1:3] and type(vars(SystemExit)["code"]) is not property
        assert (sys.exit is before[0][0]) == mpijax._platform.system.IS_LINUX
    """
    run(2, [write_script(tmp_path, source, "")], **settings).succeeded()


@pytest.mark.extended
def test_worker_processes_start_nothing(tmp_path):
    source = """
        import concurrent.futures, multiprocessing, shlex, subprocess, sys
        import mpijax

        def work(comm):
            return mpijax.is_initialized()

        if __name__ == "__main__":
            context = multiprocessing.get_context(["spawn", "forkserver"][mpijax.rank()])
            with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
                assert pool.submit(work, mpijax.world()).result() is False
            if mpijax.rank() == 0:
                child = [sys.executable, "-c", "import mpijax; mpijax.init()"]
                assert "is a rank's worker" in subprocess.getoutput(shlex.join(["exec", *child]))
            assert mpijax.allreduce(1) == 2
    """
    run(2, [write_script(tmp_path, source, "")]).succeeded()


@pytest.mark.extended
def test_some_ranks_start_alone_and_a_long_wait_for_the_others_is_explained(tmp_path):
    source = """
        import os, time
        from mpi4py import MPI
        group = MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank > 0)
        if MPI.COMM_WORLD.rank > 0:
            import mpijax, pytest
            time.sleep(11 * group.rank)
            mpijax.init(group)
            assert (mpijax.rank(), mpijax.size(), mpijax.allreduce(1)) == (group.rank, 2, 2)
            mpijax.init(), mpijax.init(group)
            with pytest.raises(ValueError, match="comm has other ranks than the world"):
                mpijax.init(MPI.COMM_WORLD)
    """
    report = run(3, [write_script(tmp_path, source, "")], auto_init=0).succeeded().stderr
    assert re.search(r"rank 0 has waited 10\S* s in init\(\) at job.py:8.*MPIJAX_AUTO_INIT", report)


@pytest.mark.extended
def test_a_bad_setting_on_one_rank_ends_the_job(tmp_path):
    source = """
        import os
        from mpi4py import MPI
        os.environ["MPIJAX_TIMEOUT"] = ["5", "soon"][MPI.COMM_WORLD.rank]
        import mpijax
    """
    outcome = run(2, [write_script(tmp_path, source, "")], limit=30)
    assert outcome.status == 1 and "MPIJAX_TIMEOUT is 'soon'" in outcome.stderr


def test_settings_are_read_as_people_write_them(tmp_path):
    source = """
        c = mpijax.config
        assert (c.timeout, c.warn_after, c.exit_grace, c.check) == (0, 300, 60, True)
    """
    settings = {"timeout": "None", "warn_after": "5m", "exit_grace": "60s", "check": " 1"}
    independent = {"SLURM_STEP_NUM_TASKS": 8, "check_launcher": 0}
    outcome = run(None, [write_script(tmp_path, source)], time_out=5, **settings, **independent)
    assert "MPIJAX_TIME_OUT is no setting" in outcome.succeeded().stderr
    assert "did you mean MPIJAX_TIMEOUT?" in outcome.stderr


@on_ranks(shm(1))
@pytest.mark.parametrize(
    "groups, files",
    [
        ("0::/job/task", {"job/cpu.max": "200000 100000", "job/task/cpu.max": "max 100000"}),
        ("3:cpu,cpuacct:/hidden", {"cpu/cpu.cfs_quota_us": "20", "cpu/cpu.cfs_period_us": "10"}),
    ],
)
def test_ranks_under_a_small_cpu_quota_are_oversubscribed(tmp_path, groups, files):
    from mpijax._platform import cpu_quota, placement

    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        os.makedirs((tmp_path / name).parent, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    own = placement.Placement(0, "host", 2**64 - 1, tuple(cpu_quota.quotas(tmp_path)), "", False)
    assert [placement.is_oversubscribed(own, [own] * ranks) for ranks in (2, 8)] == [False, True]


@pytest.mark.extended
def test_at_thread_serialized_one_thread_is_in_mpi(tmp_path):
    """A queued call waits inside MPI, and Python meanwhile names two mpi4py communicators."""
    source = """
        class Spied(MPI.Intracomm):
            def __getattribute__(self, name):
                if name not in ("handle", "__class__"):
                    calls.append(time.monotonic())
                return super().__getattribute__(name)

        calls, known, new = [], MPI.COMM_WORLD.Dup(), MPI.COMM_WORLD.Dup()
        total = jax.jit(lambda m: mpijax.allreduce(m @ m, comm=known))
        total(matrix := jnp.ones((300, 300))).block_until_ready()
        time.sleep(0.5 * rank)
        dispatched, pending = time.monotonic(), total(matrix)
        assert rank == 1 or not pending.is_ready()
        assert mpijax.size(comm=Spied(known)) == 2 and calls == []
        assert mpijax.size(comm=Spied(new)) == 2 and calls
        # The queued call cannot finish before both ranks have dispatched it.
        assert min(calls) > max(MPI.COMM_WORLD.allgather(dispatched))
    """
    script = write_script(tmp_path, source)
    run(2, [script], shm=0, MPI4PY_RC_THREAD_LEVEL="serialized").succeeded()
