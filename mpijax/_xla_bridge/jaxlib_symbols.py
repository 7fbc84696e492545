"""The names of MPItrampoline's ABI that a jaxlib looks up. The build uses this module too."""

import mmap
import re
import struct
from pathlib import Path


def _constants(library: mmap.mmap) -> tuple[int, int]:
    """Where the .rodata section of a 64-bit ELF file lies. The whole file takes long to read."""
    table, entry_bytes, count, names_entry = struct.unpack_from("<Q10x3H", library, 0x28)
    sections = [
        struct.unpack_from("<I20x2Q", library, table + i * entry_bytes) for i in range(count)
    ]
    for name, start, size in sections:
        at = sections[names_entry][1] + name
        if library[at : at + 8] == b".rodata\0":
            return start, start + size
    return 0, len(library)


def wanted_by(jaxlib: Path) -> set[str]:
    """Empty for a jaxlib that has no MPI option."""
    path = jaxlib / "libjax_common.so"
    if not path.exists():
        return set()
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as library:
        names = re.compile(rb"MPIX?ABI_\w+(?=\0)").findall(library, *_constants(library))
    return {name.decode() for name in names}
