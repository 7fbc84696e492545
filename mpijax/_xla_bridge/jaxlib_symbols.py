"""Lists the symbols of MPItrampoline's ABI that an installed jaxlib looks up when it loads.

The build runs this file by its path to generate stubs, so it may import only the standard library.
"""

import mmap
import re
import struct
from pathlib import Path


def _strings_in_elf(library: mmap.mmap) -> tuple[int, int]:
    """Returns the start and end offsets of the .rodata section of a 64-bit ELF file."""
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


def _strings_in_mach_o(library: mmap.mmap) -> tuple[int, int]:
    """Returns the start and end offsets of the __cstring section of a 64-bit Mach-O file."""
    # A section's header begins with its name and its segment's name, each padded to 16 bytes. The
    # address, the size and the file offset follow.
    header = library.find(b"__cstring".ljust(16, b"\0") + b"__TEXT".ljust(16, b"\0"))
    if header < 0:
        return 0, len(library)
    size, start = struct.unpack_from("<40xQI", library, header)
    return start, start + size


# The name of jaxlib's library on Linux and on macOS, and the function that locates its string
# constants. Searching the whole file would be slow.
_LIBRARIES = {"libjax_common.so": _strings_in_elf, "libjax_common.dylib": _strings_in_mach_o}


def symbols_needed_by(jaxlib: Path) -> set[str]:
    """Returns the symbols that the jaxlib in this folder needs, which is none if it lacks MPI."""
    path = next((jaxlib / name for name in _LIBRARIES if (jaxlib / name).exists()), None)
    if path is None:
        return set()
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as library:
        strings = _LIBRARIES[path.name](library)
        names = re.compile(rb"MPIX?ABI_\w+(?=\0)").findall(library, *strings)
    return {name.decode() for name in names}
