"""The harness shows what it is meant to show."""

import ctypes

import pytest
from harness.asserts import showing_values
from harness.jobs import on_ranks, shm
from harness.memory import MOST_BYTES_PER_CALL, growth_per_call
from harness.ranks import mpijax


@on_ranks(shm(2))
def test_an_assert_on_a_rank_shows_its_values():
    with pytest.raises(AssertionError, match="assert 2 == 5"):
        assert mpijax.size() == 5


def test_an_assert_in_a_script_shows_its_values():
    with pytest.raises(AssertionError, match=r"\[2, 2, 3, 4\]") as caught:
        exec(showing_values("assert (\n1 < 2)\nassert len('ab') == 2 and 1 + 2 == 4"), {})
    assert caught.traceback[-1].lineno + 1 == 3


@pytest.mark.extended
@pytest.mark.parametrize("allocate", [ctypes.CDLL(None).malloc, bytes])
def test_a_leak_of_a_hundred_bytes_a_call_is_seen(allocate):
    kept = [None] * 1000
    places = iter(range(1000))

    def leak(calls):
        for _ in range(calls):
            block = allocate(100)
            kept[next(places)] = block if allocate is bytes else None

    assert growth_per_call(leak, 1000) > MOST_BYTES_PER_CALL
    assert growth_per_call(lambda calls: [bytes(100) for _ in range(calls)], 1000) < 5
