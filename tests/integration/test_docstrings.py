"""Every public function has a complete docstring, and the examples in the docstrings are right."""

import doctest
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.jobs import on_ranks, shm
from harness.public_api import NAMESPACES, public_objects


def section(docstring, title):
    found = re.search(rf"^{title}:\n((?:    .*\n?|\n)+)", docstring, re.M)
    return found[1] if found else ""


def missing_parts(function):
    docstring, signature = inspect.getdoc(function) or "", inspect.signature(function)
    documented = re.findall(r"^    \**(\w+):", section(docstring, "Args"), re.M)
    missing = [name for name in signature.parameters if name not in ("self", *documented)]
    if signature.return_annotation not in (None, "None") and not section(docstring, "Returns"):
        missing.append("Returns")
    return missing + ["Communication"] * (not section(docstring, "Communication"))


@on_ranks(shm(2))
@pytest.mark.parametrize("namespace", NAMESPACES)
def test_functions_document_their_arguments_results_and_communication(namespace):
    functions = {name: f for name, f in public_objects(namespace) if inspect.isroutine(f)}
    incomplete = {name: parts for name, f in functions.items() if (parts := missing_parts(f))}
    assert functions and not incomplete, incomplete


class AnyOutput(doctest.OutputChecker):
    def check_output(self, want, got, optionflags):
        return True


@on_ranks(shm(2), limit=180)
@pytest.mark.parametrize("namespace", NAMESPACES)
def test_examples_print_what_they_show(namespace):
    """The examples run on two ranks, and show the output of rank 0."""
    import mpijax

    checker = AnyOutput() if mpijax.rank() else None
    runner = doctest.DocTestRunner(checker, verbose=False, optionflags=doctest.ELLIPSIS)
    report = []
    for name, value in public_objects(namespace):
        names = {"jax": jax, "jnp": jnp, "np": np, "mpijax": mpijax}
        examples = doctest.DocTestParser().get_doctest(value.__doc__ or "", names, name, None, None)
        runner.run(examples, out=report.append)
    assert runner.tries and not runner.failures, "".join(report)
