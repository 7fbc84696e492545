"""With a JAX whose private functions have changed, at most one feature of mpijax is lost."""

from harness.launch import QUICK, run, write_script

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


def test_a_renamed_function_costs_only_its_own_feature(tmp_path):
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
            dispatch.runtime_tokens.latest = vars(dispatch.runtime_tokens).pop("current_tokens")

        def reorder_cond():
            rule = batching.fancy_primitive_batchers[lax.cond_p]
            batching.fancy_primitive_batchers[lax.cond_p] = lambda *a, **k: rule(*a, **k)

        def check(change, lost):
            change()
            import mpijax
            total = mpijax.allreduce
            features = {
                "gradient of a scan": lambda: mpijax.jit(lambda: in_scan(total))() == 3,
                "under jax.jit": lambda: jax.jit(total)(2) == 2,
                "under vmap": lambda: jax.vmap(total)(jnp.ones(1)) == 1,
            }
            check_jax_alone()
            with pytest.raises(NotImplementedError, match=f"{lost} .*internals have changed"):
                features.pop(lost)()
            assert total(2) == 2 and all(works() for works in features.values())

        changes = {rename_hoisting: "gradient of a scan"} if hoists else {}
        changes |= {rename_tokens: "under jax.jit"}
        for change in (changes | {reorder_cond: "under vmap"}).items():
            if (pid := os.fork()) == 0:  # before JAX has started, so each has a JAX of its own
                check(*change)
                break
            assert os.waitpid(pid, 0)[1] == 0
    """
    job(tmp_path, source)
