"""Copies a build of ggml under other names, so that several can be loaded into one process.

The loader keeps one library of each name, so a second build would run the first one's kernels.
`dlmopen` avoids that too, but it gives each build its own OpenMP, and their threads would compete.
"""

import itertools
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

_PREFIX = "libggml"
_numbers = itertools.count()
_DYNAMIC_SYMBOLS, _UNIQUE, _WEAK, _SYMBOL_BYTES = 11, 10, 2, 24  # from the ELF64 format


def copy_renamed(files: Sequence[Path], folder: Path) -> tuple[Path, str]:
    """Give the copy of the first file, and the name that replaces `ggml` in the copies' names."""
    stem = f"gg{next(_numbers):02x}"  # as long as the old name, so that no offset moves
    copies = [folder / file.name.replace(_PREFIX, f"lib{stem}") for file in files]
    for file, copy in zip(files, copies, strict=True):
        content = bytearray(file.read_bytes().replace(_PREFIX.encode(), f"lib{stem}".encode()))
        _make_symbols_private(content)
        copy.write_bytes(content)
    return copies[0], stem


def _make_symbols_private(library: bytearray) -> None:
    """Weaken the symbols that g++ marks as unique, of which a process has only one."""
    (start,) = struct.unpack_from("<Q", library, 0x28)
    header_bytes, count = struct.unpack_from("<HH", library, 0x3A)
    for header in range(start, start + count * header_bytes, header_bytes):
        _, kind, _, _, offset, size_bytes = struct.unpack_from("<IIQQQQ", library, header)
        if kind == _DYNAMIC_SYMBOLS:
            info = np.frombuffer(library, np.uint8, size_bytes, offset)[4::_SYMBOL_BYTES]
            unique = info >> 4 == _UNIQUE
            info[unique] = _WEAK << 4 | info[unique] & 0xF
