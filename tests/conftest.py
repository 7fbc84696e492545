"""Runs tests marked ``on_ranks`` in a pool of real ranks, one pool at a time."""

import inspect

import pytest
from harness.launch import CHECKS_REACH
from harness.pool import Failure, Pool

_pool = None
_reached = {}  # whether each public function has run in some pool


def _quick_jobs(jobs):
    """`make test` runs a test in its first job of several ranks, and in its first on plain MPI."""
    several = [job for job in jobs if job.ranks > 1] or jobs
    return several[:1] + [job for job in several if job.name == "mpi"][:1]


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("on_ranks"):
        jobs = marker.kwargs["jobs"]
        quick, extended = _quick_jobs(jobs), pytest.mark.extended
        cases = [pytest.param(job, marks=() if job in quick else extended) for job in jobs]
        metafunc.fixturenames.append("job")
        metafunc.parametrize("job", cases, ids=str)


def _job_of(item):
    return item.callspec.params["job"] if item.get_closest_marker("on_ranks") else None


def pytest_collection_modifyitems(items):
    """Sorts the tests by job, so that each pool starts once."""
    items.sort(key=lambda item: (_job_of(item) is None, _job_of(item)))


def _close_pool():
    global _pool
    pool, _pool = _pool, None
    if not pool:
        return
    if CHECKS_REACH:
        for report in pool.run("harness.reach", "report", {}, x64=False, limit=60):
            _reached.update({name: ran or _reached.get(name) for name, ran in report.items()})
    pool.close()


@pytest.fixture(scope="session", autouse=True)
def _pools():
    yield
    _close_pool()
    unreached = [name for name, ran in _reached.items() if not ran]
    assert not unreached, f"`make test` must call every public function, but not: {unreached}"


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    global _pool
    job = _job_of(pyfuncitem)
    if _pool and _pool.job != job:
        _close_pool()
    if job is None:
        return None
    options = pyfuncitem.get_closest_marker("on_ranks").kwargs
    names = inspect.signature(pyfuncitem.obj).parameters
    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    try:
        _pool = _pool or Pool(job)
        module, name = pyfuncitem.module.__name__, pyfuncitem.originalname
        _pool.run(module, name, arguments, options["x64"], options["limit"])
    except Failure as failure:
        _pool = None
        pytest.fail(str(failure), pytrace=False)
    return True
