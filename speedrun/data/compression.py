"""Unpack gzip, Zstandard, xz and bzip2, and fail on any damage that they can detect.

A compressed file may hold several streams, as pbzip2 and cat make them. Python's lzma and bz2 take a later stream that
they cannot decode for trailing garbage, and end there without an error. So those two are read stream by stream here.
"""

import bz2
import io
import lzma
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, cast

ENDINGS = (".gz", ".zst", ".xz", ".bz2")
BLOCK_BYTES = 1 << 16

Decompressor = lzma.LZMADecompressor | bz2.BZ2Decompressor


def unpacked_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in ENDINGS else path


def unpack(raw: BinaryIO) -> io.BufferedReader:
    """The content of an open file, compressed or not."""
    from xopen import xopen

    stream = xopen(raw, "rb", threads=0)
    if isinstance(stream, lzma.LZMAFile):
        return io.BufferedReader(_BlockReader(_every_stream(raw, lzma.LZMADecompressor)), BLOCK_BYTES)
    if isinstance(stream, bz2.BZ2File):
        return io.BufferedReader(_BlockReader(_every_stream(raw, bz2.BZ2Decompressor)), BLOCK_BYTES)
    return cast(io.BufferedReader, stream)


def _every_stream(raw: BinaryIO, new_decompressor: Callable[[], Decompressor]) -> Iterator[bytes]:
    packed = raw.read(BLOCK_BYTES)
    while True:
        decompressor = new_decompressor()
        yield decompressor.decompress(packed, BLOCK_BYTES)
        while not decompressor.eof:
            packed = raw.read(BLOCK_BYTES) if decompressor.needs_input else b""
            if decompressor.needs_input and not packed:
                raise EOFError("it ends in the middle of a compressed stream")
            yield decompressor.decompress(packed, BLOCK_BYTES)
        packed = decompressor.unused_data.lstrip(b"\0")  # zero bytes may pad a stream
        while not packed:
            following = raw.read(BLOCK_BYTES)
            if not following:
                return
            packed = following.lstrip(b"\0")


class _BlockReader(io.RawIOBase):
    """Blocks of bytes as a file."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self.blocks = filter(None, blocks)  # an empty read would mean the end
        self.waiting = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        block = self.waiting or next(self.blocks, b"")
        count = min(len(buffer), len(block))
        buffer[:count] = block[:count]
        self.waiting = block[count:]
        return count
