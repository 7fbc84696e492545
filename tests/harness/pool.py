"""Ranks that stay up between tests, so that each test need not import JAX again."""

import contextlib
import gc
import importlib
import os
import subprocess
import sys
import threading
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Client, Listener, wait

import doubles

from . import launch, reach


@dataclass(frozen=True, order=True)
class Job:
    name: str
    ranks: int
    settings: tuple = ()

    def __str__(self):
        return f"{self.ranks}-{self.name}"


class Failure(Exception):
    """A test has failed or hung on some rank, and its pool has been shut down."""


class Pool:
    """The ranks of one job. Each runs ``serve``, and takes tests from pytest over a socket."""

    def __init__(self, job):
        self.job = job
        if "FEATURES" in dict(job.settings):
            doubles.build()
        self._connections = []
        self._output = []
        self._cleanup = contextlib.ExitStack()
        with Listener(family="AF_UNIX", backlog=job.ranks) as listener:
            arguments = ["-m", "harness.pool", listener.address]
            settings = launch.QUICK | dict(job.settings)
            if launch.ON_GPU and "FEATURES" not in settings:
                settings |= {"JAX_PLATFORMS": "cuda,cpu", "gpu_transport": launch.ON_GPU}
            if "hosts" in settings:
                settings["hosts"] = self._cleanup.enter_context(launch.hosts_or_skip())
            self._process = launch.start(job.ranks, arguments, limit=1800, **settings)
            for stream in (self._process.stdout, self._process.stderr):
                threading.Thread(target=self._output.extend, args=[stream], daemon=True).start()
            accepting = threading.Thread(target=self._accept, args=[listener], daemon=True)
            accepting.start()
            deadline = time.monotonic() + 120 * launch.SLOWDOWN
            while accepting.is_alive():
                accepting.join(0.1)
                if self._process.poll() is not None or time.monotonic() > deadline:
                    self._fail("the ranks did not start")

    def _accept(self, listener):
        self._connections.extend(listener.accept() for _ in range(self.job.ranks))

    def _fail(self, message):
        self._process.terminate()
        self._process.wait()
        self._cleanup.close()
        raise Failure(f"{message}\n{''.join(self._output)}")

    def run(self, module, name, arguments, x64, limit):
        """Calls a function on all ranks, and returns the list of their results."""
        self._output.clear()
        for connection in self._connections:
            connection.send((module, name, arguments, x64))
        running, errors, results = list(self._connections), [], []
        deadline = time.monotonic() + limit * launch.SLOWDOWN
        while running and (ready := wait(running, deadline - time.monotonic())):
            for connection in ready:
                running.remove(connection)
                try:
                    error, result = connection.recv()
                except (EOFError, ConnectionError):
                    error, result = "a rank died", None
                results.append(result)
                if error:
                    errors.append(error)
                    deadline = min(deadline, time.monotonic() + 2)
        if errors or running:
            self._fail("\n".join(errors) or f"{len(running)} ranks hung for {limit} s")
        return results

    def close(self):
        for connection in self._connections:
            connection.close()
        try:
            status = self._process.wait(60 * launch.SLOWDOWN)
        except subprocess.TimeoutExpired:
            status = "a hang"
        if status != 0:
            self._fail(f"the ranks ended with {status}")
        self._cleanup.close()


def serve(address):
    """Runs on each rank: calls the functions that pytest names, until the connection closes."""
    if launch.CHECKS_REACH:
        reach.start_recording()
    if "FEATURES" in os.environ:
        doubles.install(os.environ["FEATURES"])
    mpijax = importlib.import_module("mpijax")  # first, as MPIJAX_SHARDING needs
    import jax

    if launch.ON_GPU and "FEATURES" not in os.environ:
        mpijax.use_local_gpu()
        assert jax.default_backend() == "gpu"
    gc.freeze()  # tracing makes many objects, and collecting them takes a sixth of the time
    gc.set_threshold(100_000)
    with Client(address) as connection:
        while True:
            try:
                module, name, arguments, x64 = connection.recv()
            except EOFError:
                return
            try:
                jax.config.update("jax_enable_x64", x64)
                result = getattr(importlib.import_module(module), name)(**arguments)
                mpijax.synchronize()
                connection.send((None, result))
            except BaseException:
                connection.send((f"on rank {mpijax.rank()}:\n{traceback.format_exc()}", None))


if __name__ == "__main__":
    import pytest

    class Server:
        """Serves from within a pytest session, whose import hook makes asserts show values."""

        def pytest_collection(self):
            pytest.register_assert_rewrite("harness.ranks")
            serve(sys.argv[1])
            pytest.exit("served", 0)

    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    options = [
        "-qs",
        "-o",
        "markers=on_ranks\nextended\nslow\nnetket",
        "--noconftest",
        "-p",
        "no:cacheprovider",
        "-p",
        "no:faulthandler",
    ]
    sys.exit(pytest.main([*options, "-p", "no:logging", "-p", "no:warnings"], [Server()]))
