"""Finds the collectives of a compiled program, and their replica groups, in its HLO text."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

# Matches a line such as `%x = f32[4]{0} all-reduce(%y), replica_groups={{0,1}}`. XLA may split a
# collective into a `-start` and a `-done` instruction, of which the first has the replica groups.
_INSTRUCTION = re.compile(
    r"^ *(?:ROOT )?\S+ = (?P<shapes>[^=\n]*(?:/\*index=[^=\n]*)*) (?P<name>all-reduce|all-gather|"
    r"reduce-scatter|all-to-all|collective-permute)(?P<start>-start)?\((?P<rest>.*)",
    re.M,
)
# Matches `[2,4]T(1,0)`, which stands for `arange(8).reshape(2, 4).transpose(1, 0)`.
_IOTA = r"\[(?P<sizes>[\d,]+)\](?:T\((?P<order>[\d,]+)\))?"
# Matches the quoted name of a mesh axis.
_AXIS = r"'((?:[^'\\]|\\.)*)'"

# Each group lists its members as positions in the program's list of devices.
Groups = list[list[int]]


class Collective(NamedTuple):
    """One collective instruction of a program."""

    name: str  # such as "all-reduce", without "-start"
    results: list[tuple[str, int]]  # the dtype in XLA's spelling, and the number of elements
    groups: Groups

    @property
    def is_in_bytes(self) -> bool:
        """Whether XLA sends plain bytes, and so needs no MPI type for the elements."""
        return self.name in ("all-to-all", "collective-permute")

    @property
    def needs_float16(self) -> bool:
        """Whether XLA would need an MPI type for float16, which it does not have."""
        return not self.is_in_bytes and any(dtype == "f16" for dtype, _ in self.results)


def itemsize(dtype: str) -> int:
    """Returns the bytes in one element of a dtype in XLA's spelling, such as "f8e4m3fn"."""
    bits = re.search(r"\d+", dtype)  # Only the first number counts bits, and "pred" has no number.
    return max(int(bits[0]) // 8, 1) if bits else 1


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _iota(found: re.Match[str]) -> np.ndarray:
    """Returns the flat list of devices that a match of ``_IOTA`` stands for."""
    sizes = _numbers(found["sizes"])
    order = _numbers(found["order"]) if found["order"] else range(len(sizes))
    return np.arange(math.prod(sizes)).reshape(sizes).transpose(order).ravel()


def _along_mesh(mesh: str, ids: str | None, chosen: str) -> Groups:
    """Returns the groups of devices that differ only along the ``chosen`` axes of a mesh.

    ``mesh`` lists the axes as `'x'=2,'y'=6`, and ``ids`` orders the devices. A part of an axis may
    be chosen: `'y':(2)3` is the factor 3 of the axis y that follows a factor 2.
    """
    lengths = {name: int(length) for name, length in re.findall(rf"{_AXIS}=(\d+)", mesh)}
    if ids is None:
        devices = np.arange(math.prod(lengths.values()))
    else:
        devices = _iota(found) if (found := re.fullmatch(_IOTA, ids)) else np.array(_numbers(ids))
    spans = [
        (name, int(before or 1), int(before or 1) * int(length or lengths[name]))
        for name, before, length in re.findall(rf"{_AXIS}(?::\((\d+)\)(\d+))?", chosen)
    ]
    # Split each axis wherever a chosen part begins or ends, so that each part is a whole axis.
    factors = []
    for name, length in lengths.items():
        cuts = sorted({1, length}.union(*(span[1:] for span in spans if span[0] == name)))
        factors += [(name, low, high) for low, high in zip(cuts, cuts[1:], strict=False)]
    inner = [factors.index(span) for span in spans if span[1] != span[2]]
    devices = devices.reshape([high // low for _, low, high in factors])
    size = math.prod(devices.shape[i] for i in inner)
    # Depending on its version, XLA orders the axes as chosen or as in the mesh. Return the groups
    # of both orders, because registering a group that is never used does no harm.
    return [
        group
        for axes in {tuple(inner), tuple(sorted(inner))}
        for group in np.moveaxis(devices, axes, range(-len(axes), 0)).reshape(-1, size).tolist()
    ]


def _groups(attributes: str, num_devices: int) -> Groups:
    """Parses `replica_groups=` in any of its forms: absent, a list, an iota, or mesh axes."""
    text = attributes.partition(", metadata=")[0].partition("replica_groups=")[2]
    if not text or text.startswith("{}"):
        return [list(range(num_devices))]
    if text.startswith("{{"):
        return [_numbers(group) for group in text[: text.index("}}")].split("},")]
    if found := re.match(rf"\[(?P<count>\d+),\d+\]<={_IOTA}", text):
        return _iota(found).reshape(int(found["count"]), -1).tolist()
    if found := re.match(r"mesh\[(.*?\d)\](?:, device_ids=\((.*?)\))? \{(.*?)\}(?:,|$)", text):
        return _along_mesh(*found.groups())
    raise NotImplementedError(
        f"mpijax cannot read this jaxlib's replica_groups={text}. Upgrade mpijax, or downgrade jax."
    )


def _tuple_elements(shape: str) -> list[str]:
    """Splits the text of a tuple shape at the commas that are outside any inner brackets."""
    elements, depth = [""], 0
    for character in shape[1:-1]:
        depth += (character in "([{") - (character in ")]}")
        if character == "," and depth == 0:
            elements.append("")
        else:
            elements[-1] += character
    return elements


def collectives_in(text: str, num_devices: int) -> Iterator[Collective]:
    """Yields the collectives in the HLO text of a program that runs on ``num_devices`` devices."""
    for found in _INSTRUCTION.finditer(text):
        output = found["shapes"]
        if found["start"] and found["name"] != "all-reduce":
            output = _tuple_elements(output)[1]  # The tuple is (operands, results, context...).
        shapes = re.findall(r"(\w+)\[([\d,]*)\]", output)
        results = [(dtype, math.prod(_numbers(shape))) for dtype, shape in shapes]
        yield Collective(found["name"], results, _groups(found["rest"], num_devices))


def has_float16_collectives(text: str) -> bool:
    """Returns whether a program reduces or gathers float16."""
    # The groups do not matter here, so neither does the number of devices.
    return "f16[" in text and any(found.needs_float16 for found in collectives_in(text, 1))


def has_collectives_in_several_computations(text: str) -> bool:
    """Returns whether more than one computation, such as a loop's body, contains a collective."""
    return sum(bool(_INSTRUCTION.search(body)) for body in text.split("\n}\n")) > 1
