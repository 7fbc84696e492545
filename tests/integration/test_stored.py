"""Results and accumulators that earlier releases stored still load, and have the same meaning.

Users store these objects as pickles, and as pytree leaves with a library such as Orbax.
tests/stored/write_sample.py shows how each object of format_2.pickle was made, in one process.
"""

import pickle

import jax
import numpy as np
import pytest
from harness.jobs import on_ranks, shm
from harness.launch import TESTS
from harness.ranks import assert_close, mpijax

pytestmark = on_ranks(shm(2))


def load(number=2):
    return pickle.loads((TESTS / f"stored/format_{number}.pickle").read_bytes())


def made_today(name):
    """Returns the accumulator that today's code makes of the stored inputs."""
    inputs = load()["inputs"]
    if name == "moments":
        return mpijax.stats.Moments.of(inputs["rows"], inputs["weights"])
    return mpijax.stats.RunningChains.of({"energy": inputs["draws"]}, max_lag=4)


def restored(name, source):
    """Returns the stored accumulator, unpickled or rebuilt from its leaves by key path."""
    if source == "pickle":
        return load()[name]
    leaves = load()["leaves"][name]
    return jax.tree.map_with_path(
        lambda path, _: leaves[jax.tree_util.keystr(path)], made_today(name)
    )


def split_r_hat(draws):
    halves = draws.reshape(2 * len(draws), -1)
    length, within = halves.shape[1], halves.var(1, ddof=1).mean()
    return np.sqrt((length - 1) / length + halves.mean(1).var(ddof=1) / within)


def test_what_the_first_release_pickled_still_loads():
    stored = load(1)
    moments = stored["moments"].update(7.0)
    assert (moments.count, moments.mean, stored["chains"].mean) == (4, 4, 3.5)
    merged = moments.allreduce()
    assert (merged.count, merged.mean) == (8, 4)
    assert stored["status"] == mpijax.Status(1, 7) and stored["wildcard"] is mpijax.ANY_TAG


def test_stored_statistics_keep_the_meaning_of_each_field():
    stored = load()
    draws, weights = stored["inputs"]["draws"], stored["inputs"]["weights"]

    chains = stored["chain_stats"]
    assert type(chains) is mpijax.stats.ChainStats and chains.count == 32
    assert_close([chains.mean, chains.variance], [draws.mean(), draws.var()])
    assert_close([chains.tau * chains.ess, chains.r_hat], [32.0, split_r_hat(draws)])
    error = draws.std(ddof=1) / np.sqrt(chains.ess)
    assert_close(chains.error_of_mean, error)

    square = stored["derived_stats"]
    assert type(square) is mpijax.stats.DerivedStats
    assert_close([square.mean, square.error_of_mean], [draws.mean() ** 2, 2 * draws.mean() * error])
    assert_close([square.tau, square.ess, square.r_hat], [chains.tau, chains.ess, chains.r_hat])

    weighted, shares = stored["importance_stats"], weights / weights.sum()
    assert type(weighted) is mpijax.stats.ImportanceStats
    assert_close([weighted.log_z, weighted.ess], [np.log(weights.mean()), 1 / (shares @ shares)])
    assert_close(weighted.log_z_error, weights.std() / weights.mean() / np.sqrt(len(weights)))
    assert not (chains.reliable or square.reliable or weighted.reliable)  # There are 32 draws.
    assert_close(weighted.mean, mean := shares @ draws[0])
    assert_close(weighted.error_of_mean, np.linalg.norm(shares * (draws[0] - mean)))


def test_a_stored_solve_keeps_its_solution_and_its_info():
    x, info = load()["solve"]
    assert type(info) is mpijax.linalg.SolveInfo
    assert_close(x, np.array([1, 0.5, 0.25]))
    assert info.converged and info.iterations == 3 and info.residual < 1e-5


def test_a_stored_world_and_partition_belong_to_the_job_that_loads_them():
    stored = load()
    assert stored["world"] is mpijax.world()
    assert stored["partition"] == mpijax.partition(7) and stored["partition"].counts == (4, 3)


def test_a_stored_status_and_the_wildcards_load():
    stored = load()
    status = stored["status"]
    assert type(status) is mpijax.Status and (status.source, status.tag) == (0, 7)
    assert stored["wildcards"] == (mpijax.ANY_SOURCE, mpijax.ANY_TAG)


def test_a_stored_profile_loads_and_prints():
    stored = load()
    profile, (row,) = stored["profile"], stored["profile"].rows
    assert type(profile) is mpijax.Profile and profile.ranks == 1 and profile.seconds > 0
    assert (row.function, row.calls, row.bytes) == ("allreduce", 3, 3 * 64)
    assert row.site.startswith("write_sample.py:") and row.site in repr(profile)
    assert stored["profile_row"] == mpijax.ProfileRow(
        site="job.py:3",
        function="mean",
        calls=2,
        bytes=64,
        moving=0.5,
        waiting=0.25,
        slowest_rank=1,
    )
    assert type(row) is type(stored["profile_row"]) is mpijax.ProfileRow


def test_new_pickles_name_public_modules():
    profile = mpijax.Profile([load()["profile_row"]], ranks=2, seconds=1.0)
    objects = [profile, mpijax.Status(1, 7), mpijax.partition(7)]
    assert b"mpijax._" not in (data := pickle.dumps(objects))
    assert pickle.loads(data) == objects


@pytest.mark.parametrize("name", ["moments", "running_chains"])
def test_accumulators_keep_the_paths_shapes_and_dtypes_of_their_leaves(name):
    stored = [(path, leaf.shape, leaf.dtype) for path, leaf in load()["leaves"][name].items()]
    for accumulator in (made_today(name), load()[name]):
        leaves = jax.tree.leaves_with_path(accumulator)
        assert [(jax.tree_util.keystr(path), x.shape, x.dtype) for path, x in leaves] == stored


@pytest.mark.parametrize("source", ["pickle", "leaves"])
def test_stored_moments_continue(source):
    """Every rank starts from the stored samples, and adds samples of its own."""
    rows, weights = (load()["inputs"][name] for name in ("rows", "weights"))
    more = {name: x + 1 + mpijax.rank() for name, x in rows.items()}
    moments = restored("moments", source).update(more, weights).allreduce()
    assert moments.count == 4 * len(weights)
    for name, x in rows.items():
        x, w = np.concatenate([x, x + 1, x, x + 2]), np.tile(weights, 4)
        assert_close(moments.mean[name], mean := np.average(x, weights=w))
        assert_close(moments.variance[name], np.average(abs(x - mean) ** 2, weights=w))


@pytest.mark.parametrize("source", ["pickle", "leaves"])
def test_stored_chains_continue(source):
    """Every rank starts from the stored chains, and continues them with draws of its own."""
    draws = load()["inputs"]["draws"]
    by_rank = [draws[:, ::-1] + 0.25 * (1 + rank) for rank in range(mpijax.size())]
    found, uninterrupted = (
        chains.update({"energy": by_rank[mpijax.rank()]}).stats()["energy"]
        for chains in (restored("running_chains", source), made_today("running_chains"))
    )
    whole = np.concatenate([np.hstack([draws, more]) for more in by_rank])
    assert found.count == whole.size
    assert_close([found.mean, found.variance], [whole.mean(), whole.var()])
    assert_close(found, uninterrupted)
