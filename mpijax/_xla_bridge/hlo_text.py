"""Reads the collectives of a compiled program from XLA's text of it."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_INSTRUCTION = re.compile(
    r"^ *(?:ROOT )?\S+ = (?P<shapes>[^=\n]*(?:/\*index=[^=\n]*)*) (?P<name>all-reduce|all-gather|"
    r"reduce-scatter|all-to-all|collective-permute)\((?P<rest>.*)",
    re.M,
)
_IOTA = r"\[(?P<sizes>[\d,]+)\](?:T\((?P<order>[\d,]+)\))?"
_AXIS = r"'((?:[^'\\]|\\.)*)'"

Groups = list[list[int]]  # of positions in the program's list of devices


class Collective(NamedTuple):
    name: str
    results: list[tuple[str, int]]  # the dtype in XLA's spelling, and the number of elements
    groups: Groups


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _iota(found: re.Match[str]) -> np.ndarray:
    sizes = _numbers(found["sizes"])
    order = _numbers(found["order"]) if found["order"] else range(len(sizes))
    return np.arange(math.prod(sizes)).reshape(sizes).transpose(order).ravel()


def _along_mesh(mesh: str, ids: str | None, chosen: str) -> Groups:
    """An axis may be given in part: 'x':(2)3 is the factor 3 that follows a factor 2 of x."""
    lengths = {name: int(length) for name, length in re.findall(rf"{_AXIS}=(\d+)", mesh)}
    if ids is None:
        devices = np.arange(math.prod(lengths.values()))
    else:
        devices = _iota(found) if (found := re.fullmatch(_IOTA, ids)) else np.array(_numbers(ids))
    spans = [
        (name, int(before or 1), int(before or 1) * int(length or lengths[name]))
        for name, before, length in re.findall(rf"{_AXIS}(?::\((\d+)\)(\d+))?", chosen)
    ]
    factors = []
    for name, length in lengths.items():
        cuts = sorted({1, length}.union(*(span[1:] for span in spans if span[0] == name)))
        factors += [(name, low, high) for low, high in zip(cuts, cuts[1:], strict=False)]
    inner = [factors.index(span) for span in spans if span[1] != span[2]]
    devices = devices.reshape([high // low for _, low, high in factors])
    size = math.prod(devices.shape[i] for i in inner)
    # Versions of XLA may order the axes as given or as in the mesh. A spare group does no harm.
    return [
        group
        for axes in {tuple(inner), tuple(sorted(inner))}
        for group in np.moveaxis(devices, axes, range(-len(axes), 0)).reshape(-1, size).tolist()
    ]


def _groups(attributes: str, num_devices: int) -> Groups:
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


def collectives_in(text: str, num_devices: int) -> Iterator[Collective]:
    for found in _INSTRUCTION.finditer(text):
        shapes = re.findall(r"(\w+)\[([\d,]*)\]", found["shapes"])
        results = [(dtype, math.prod(_numbers(shape))) for dtype, shape in shapes]
        yield Collective(found["name"], results, _groups(found["rest"], num_devices))
