"""The collectives of a sharded program are read correctly from XLA's text of the program."""

import runpy

import pytest
from harness.launch import ROOT

# Importing the module through its package would start MPI in pytest's own process.
hlo_text = runpy.run_path(str(ROOT / "mpijax/_xla_bridge/hlo_text.py"))

GROUPS = "replica_groups={{0,1},{2,3}}"


def collectives_in(*instructions):
    text = "\n".join(f"  %x.{i} = {line}" for i, line in enumerate(instructions))
    return list(hlo_text["collectives_in"](text, 4))


@pytest.mark.parametrize(
    "name, shapes, results",
    [
        ("all-reduce", "f32[2,3]{1,0}", [("f32", 6)]),
        ("all-reduce", "(f32[2]{0}, s32[])", [("f32", 2), ("s32", 1)]),
        ("all-gather", "(f32[2,3]{1,0}, f32[4,3]{1,0})", [("f32", 12)]),
        ("all-gather", "((f32[2], s8[1]), (f32[4], /*index=1*/s8[2]))", [("f32", 4), ("s8", 2)]),
        ("reduce-scatter", "((f32[4]{0}), f32[2]{0})", [("f32", 2)]),
        ("all-to-all", "((u8[3]{0}, u8[3]{0}), (u8[3]{0}, u8[3]{0}))", [("u8", 3)] * 2),
        ("collective-permute", "(f32[5]{0}, f32[5]{0}, u32[], u32[])", [("f32", 5)]),
    ],
)
def test_an_asynchronous_collective_is_found_once(name, shapes, results):
    found = collectives_in(f"{shapes} {name}-start(%a), {GROUPS}", f"f32[1] {name}-done(%x.0)")
    assert found == [(name, results, [[0, 1], [2, 3]])]


def test_a_blocking_collective_has_all_the_results_of_its_tuple():
    found = collectives_in("(f32[4]{0}, s8[2]{0}) all-gather(%a, %b), replica_groups=[2,2]<=[4]")
    assert found == [("all-gather", [("f32", 4), ("s8", 2)], [[0, 1], [2, 3]])]


@pytest.mark.parametrize(
    "instruction, expected",
    [
        ("f16[2]{0} all-reduce(%a)", True),
        ("(f32[4]{0}, f16[2]{0}) all-gather(%a, %b)", True),
        ("f16[] reduce-scatter(%a)", True),
        ("bf16[2]{0} all-reduce(%a)", False),
        ("f16[2]{0} collective-permute(%a)", False),
        ("(f16[2]{0}, f16[2]{0}) all-to-all(%a, %b)", False),
        ("f16[2]{0} negate(%all-reduce)", False),
    ],
)
def test_only_reductions_and_gathers_need_a_type_for_float16(instruction, expected):
    assert hlo_text["has_float16_collectives"](f"  %x = {instruction}") == expected


def test_the_size_of_an_element():
    sizes = {"pred": 1, "s4": 1, "f8e4m3fn": 1, "f8e4m3b11fnuz": 1, "f4e2m1fn": 1, "bf16": 2}
    sizes |= {"u32": 4, "f64": 8, "c128": 16}
    assert {dtype: hlo_text["itemsize"](dtype) for dtype in sizes} == sizes
