"""The probes pass on this JAX, and a change in JAX's internals costs only one feature."""

import jax
import pytest
from harness.jobs import on_ranks, shm
from harness.launch import QUICK, run, write_script
from harness.ranks import mpijax

PRELUDE = """\
import inspect, jax, jax.numpy as jnp, pytest
from jax import lax
from jax._src import dispatch
from jax._src.interpreters import batching, pxla
from jax._src.lax.control_flow import loops

hoists = hasattr(loops, "_scan_known_hoisting")  # until jax 0.12.1

def edit(owner, name, old, new):
    "Runs a function's source again in its module, with a change."
    import textwrap
    function, found = getattr(owner, name), {}
    source = textwrap.dedent(inspect.getsource(function))
    assert old in source
    exec(source.replace(old, new), function.__globals__, found)
    delattr(owner, name)
    for name, function in found.items():
        setattr(owner, name, function)

def in_scan(f):
    return jax.grad(lambda w: lax.scan(lambda c, _: (c + w * f(1.0), None), 0.0, length=3)[0])(1.0)

def in_cond(f, take=(True, False)):
    return jax.vmap(lambda take: lax.cond(take, f, jnp.sin, 0.0))(jnp.array(take)).tolist()

def check_jax_alone():
    seen = []
    jax.jit(lambda: jax.debug.callback(seen.append, 1, ordered=True))()
    jax.effects_barrier()
    assert (in_scan(jnp.abs), in_cond(jnp.cos), seen) == (3, [1, 0], [1])
"""


def job(tmp_path, source):
    return run(None, [write_script(tmp_path, source, PRELUDE)], **QUICK).succeeded()


@pytest.mark.extended
def test_functions_that_gained_a_keyword_go_on_working(tmp_path):
    source = """
        def with_keyword(f):
            def gained(*args, novel=None, **kwargs):
                assert novel == 1
                return f(*args, **kwargs)
            gained.__wrapped__ = f
            return gained

        def passing_keyword(f):
            return lambda *args, **kwargs: f(*args, novel=1, **kwargs)

        def change(how):
            programs, rules = pxla.ExecuteReplicated, batching.fancy_primitive_batchers
            programs.__call__ = how(programs.__call__)
            rules[lax.cond_p] = how(rules[lax.cond_p])
            lax.while_p.abstract_eval = how(lax.while_p.abstract_eval)

        if hoists:
            edit(loops, "_scan_known_hoisting", "):\\n  # To", ", *, novel):\\n  # To")
        change(with_keyword)
        jax.__version__ = "0.99.0"
        import mpijax
        change(passing_keyword)
        if hoists:
            loops._scan_known_hoisting = passing_keyword(loops._scan_known_hoisting)
        check_jax_alone()
        assert (in_scan(mpijax.allreduce), jax.jit(mpijax.allreduce)(2)) == (3, 2)
        assert lax.while_loop(lambda i: mpijax.allreduce(i) < 2, lambda i: i + 1, 0) == 2
        with pytest.raises(NotImplementedError, match="cond whose predicate is batched"):
            in_cond(mpijax.allreduce)
    """
    assert job(tmp_path, source).stderr.count("mpijax is tested up to jax") == 1


@on_ranks(shm(2))
def test_a_receive_in_a_checkpointed_scan_runs_in_every_iteration():
    def loss(weight, offset):
        def step(total, _):
            return total + weight * (mpijax.recv(0.0, 0) + jax.numpy.abs(offset)), None

        return jax.lax.scan(step, 0.0, length=3)[0]

    if mpijax.rank() == 0:
        for value in (1.0, 2.0, 4.0):
            mpijax.send(value, 1)
    else:
        assert jax.jit(jax.value_and_grad(jax.checkpoint(loss)))(2.0, -10.0) == (74, 37)


def test_every_probe_passes_inside_a_trace_and_none_starts_the_back_end(tmp_path):
    source = """
        import mpijax
        from jax._src.xla_bridge import backends_are_initialized
        from mpijax._jax import features

        def probe_all(x):
            for feature in features._probes:
                features.run_probe(feature)

        jax.config.update("jax_disable_jit", True), jax.config.update("jax_debug_nans", True)
        probe_all(None)
        assert not backends_are_initialized() and features._passed
        jax.devices()
        jax.make_jaxpr(jax.vmap(probe_all))(jnp.ones(2))
        assert not features._failed, features._failed
        assert features._passed == set(features.Feature) - {features.Feature.SHARDING}
    """
    job(tmp_path, source)


def test_one_rank_alone_may_run_the_probes_of_a_sharded_program(tmp_path):
    source = """
        import numpy as np
        from jax.experimental.multihost_utils import process_allgather
        from mpijax._jax import features

        if jax.process_index() == 0:
            jax.__version__ = "0.99.0"
        assert process_allgather(np.int32(jax.process_index())).tolist() == [0, 1]
        assert (features.Feature.SHARDING in features._passed) == (jax.process_index() == 0)
        if jax.process_index() == 0:
            for feature in features.Feature:
                features.require(feature)
            assert features._passed == set(features.Feature)
    """
    run(2, ["-m", "mpijax_run", write_script(tmp_path, source, PRELUDE)], **QUICK).succeeded()


@pytest.mark.extended
def test_a_change_in_jax_costs_only_its_own_feature(tmp_path):
    source = """
        import os
        from jax._src.interpreters import ad, partial_eval

        def rename_hoisting():
            rules = {"_scan_linearize": ad.primitive_linearizations}
            rules["_scan_partial_eval"] = partial_eval.custom_partial_eval_rules
            for name in ("_scan_known_hoisting", *rules):
                edit(loops, name, "_scan_known_hoisting", "_hoist")
            for name, table in rules.items():
                table[lax.scan_p] = getattr(loops, name)

        def rename_tokens():
            for name in ("clear", "get_token_input", "set_token_result", "block_until_ready"):
                edit(dispatch.RuntimeTokenSet, name, "current_tokens", "latest")
            dispatch.RuntimeTokenSet.latest = {}
            edit(dispatch.RuntimeTokenSet, "__init__", "current_tokens", "latest")
            del dispatch.runtime_tokens.current_tokens

        # The remaining changes keep every name and signature that mpijax looks up.
        def bypass_dispatch():
            programs = pxla.ExecuteReplicated
            pxla.Newer = type("Newer", (programs,), {"__call__": programs.__call__})
            edit(pxla.UnloadedMeshExecutable, "build_unsafe_call", "ExecuteReplicated", "Newer")

        def move_predicate_last():
            def reversing(rule):
                return lambda batch, args, dims, **kw: rule(batch, args[::-1], dims[::-1], **kw)

            rules = batching.fancy_primitive_batchers
            rules[lax.cond_p] = reversing(rules[lax.cond_p])
            import mpijax
            rules[lax.cond_p] = reversing(rules[lax.cond_p])

        def bypass_while_guard():
            lax.while_p.def_effectful_abstract_eval = lambda rule: None

        def raise_another_nan_error():
            dispatch.InternalFloatingPointError = type("Newer", (Exception,), {})

        def hide_device_count():
            import mpijax
            mpijax._jax.private.num_devices = lambda ctx: 1
            jax.config.update("jax_num_cpu_devices", 2)

        def check(change, lost):
            jax.__version__ = "0.99.0"
            change()
            import mpijax
            total = mpijax.allreduce
            features = {
                "gradient of a scan": lambda: mpijax.jit(lambda: in_scan(total))() == 3,
                "under jax.jit": lambda: jax.jit(total)(2) == 2,
                "under vmap": lambda: jax.vmap(total)(jnp.ones(1)) == 1,
                "jax_debug_infs": jax.debug_nans(True)(lambda: total(jnp.ones(3))[0] == 1),
            }
            check_jax_alone()
            with pytest.raises(NotImplementedError, match=f"{lost} .*internals have changed"):
                features.pop(lost, lambda: total(2))()
            if change is not hide_device_count:  # which costs all calls in this process
                assert total(2) == 2 and all(works() for works in features.values())

        changes = {rename_hoisting: "gradient of a scan"} if hoists else {}
        changes |= {rename_tokens: "under jax.jit", bypass_dispatch: "under jax.jit"}
        changes |= {move_predicate_last: "under vmap", bypass_while_guard: "under vmap"}
        changes |= {raise_another_nan_error: "jax_debug_infs", hide_device_count: "several devices"}
        for change in changes.items():
            if (pid := os.fork()) == 0:  # JAX has not started, so each child has a JAX of its own.
                check(*change)
                break
            assert os.waitpid(pid, 0)[1] == 0, change
    """
    job(tmp_path, source)
