"""Runs tests marked ``on_ranks`` in a pool of real ranks, one pool at a time."""

import inspect

import pytest
from harness.pool import Failure, Pool

_pool = None


def pytest_configure(config):
    config.addinivalue_line("markers", "on_ranks: see harness.jobs.on_ranks")


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("on_ranks"):
        metafunc.fixturenames.append("job")
        metafunc.parametrize("job", marker.kwargs["jobs"], ids=str)


def _job_of(item):
    return item.callspec.params["job"] if item.get_closest_marker("on_ranks") else None


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: (_job_of(item) is None, _job_of(item)))


def _close_pool():
    global _pool
    pool, _pool = _pool, None
    if pool:
        pool.close()


@pytest.fixture(scope="session", autouse=True)
def _pools():
    yield
    _close_pool()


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
