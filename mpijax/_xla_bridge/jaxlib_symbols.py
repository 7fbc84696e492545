"""Lists the symbols of MPItrampoline's ABI that an installed jaxlib looks up when it loads.

The build runs this file by its path to generate stubs, so it may import only the standard library.
"""

import mmap
import re
import struct
from pathlib import Path


def _rodata_range(library: mmap.mmap) -> tuple[int, int]:
    """Returns the start and end offsets of the .rodata section of a 64-bit ELF file.

    That section holds the string constants, and searching the whole file would be slow.
    """
    # Read e_shoff, e_shentsize, e_shnum and e_shstrndx from the file header. Then read sh_name,
    # sh_offset and sh_size from each section header.
    table, entry_bytes, count, names_entry = struct.unpack_from("<Q10x3H", library, 0x28)
    sections = [
        struct.unpack_from("<I20x2Q", library, table + i * entry_bytes) for i in range(count)
    ]
    for name, start, size in sections:
        at = sections[names_entry][1] + name
        if library[at : at + 8] == b".rodata\0":
            return start, start + size
    return 0, len(library)


def symbols_needed_by(jaxlib: Path) -> set[str]:
    """Returns the symbols that the jaxlib in this folder needs, which is none if it lacks MPI."""
    path = jaxlib / "libjax_common.so"
    if not path.exists():
        return set()
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as library:
        names = re.compile(rb"MPIX?ABI_\w+(?=\0)").findall(library, *_rodata_range(library))
    return {name.decode() for name in names}
