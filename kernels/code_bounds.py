#!/usr/bin/env python3
"""Tells a kernel where its own code lies, and packs it into a fatbin: see common/own_code.cuh.

    code_bounds.py NVCC CUBIN FATBIN OPTION...

CUDA C++ cannot name that address. A pointer to a kernel is relocated to a descriptor for launches
from the device, which is 0 without them. This gives the two pointers of `code_bounds` the ordinary
relocation of a 64-bit address instead, and adds the code's size to the second.
"""

from __future__ import annotations

import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

# The fields of ELF64's structures that are used here.
SECTION_TABLE = struct.Struct("<40xQ12xH")  # the table's offset, and its number of sections
SECTION = struct.Struct("<4xI16xQQII16x")  # type, offset, size, symbol table, relocated section
SYMBOL = struct.Struct("<I2xHQQ")  # name, section, offset, size
RELOCATION = struct.Struct("<QIIq")  # offset, type, symbol, addend
SHT_SYMTAB, SHT_RELA = 2, 4
R_CUDA_64, R_CUDA_FUNC_DESC_64 = 0x02, 0x23
POINTER_BYTES = 8


def sections_of(cubin: bytes, wanted: int) -> Iterator[tuple[range, int, int]]:
    """Each section of a type: its bytes, and the two sections that it refers to."""
    table, count = SECTION_TABLE.unpack_from(cubin)
    for kind, at, size, link, info in SECTION.iter_unpack(cubin[table:][: count * SECTION.size]):
        if kind == wanted:
            yield range(at, at + size), link, info


def with_bounds(cubin: bytes) -> bytes:
    ((table, strings, _),) = sections_of(cubin, SHT_SYMTAB)
    names = SECTION.unpack_from(cubin, SECTION_TABLE.unpack_from(cubin)[0] + strings * SECTION.size)
    symbols = list(SYMBOL.iter_unpack(cubin[table.start : table.stop]))
    # For the place of each pointer, the multiple of the code's size to add to it.
    pointers = {
        (section, offset + index * POINTER_BYTES): index
        for name, section, offset, _ in symbols
        if cubin.startswith(b"code_bounds\0", names[1] + name)
        for index in range(2)
    }
    changed, count = bytearray(cubin), 0
    for entries, _, section in sections_of(cubin, SHT_RELA):
        for at in entries[:: RELOCATION.size]:
            offset, kind, symbol, _ = RELOCATION.unpack_from(cubin, at)
            if kind == R_CUDA_FUNC_DESC_64 and (section, offset) in pointers:
                addend = pointers[section, offset] * symbols[symbol][-1]
                RELOCATION.pack_into(changed, at, offset, R_CUDA_64, symbol, addend)
                count += 1
    if count != 2:
        print("warning: with this nvcc, a kernel cannot prefetch its code", file=sys.stderr)
        return cubin
    return bytes(changed)


def main(nvcc: str, cubin: str, fatbin: str, *options: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        changed = Path(folder, Path(cubin).name)
        changed.write_bytes(with_bounds(Path(cubin).read_bytes()))
        command = [nvcc, "-fatbin", "-Xfatbin=-compress-all", *options, "-o", fatbin, str(changed)]
        subprocess.run(command, check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
