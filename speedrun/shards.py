"""Token shards: 256 little-endian int32 (magic, version, token count, zeros), then the tokens as uint16."""

import glob
import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from speedrun.errors import Refusal
from speedrun.paths import user_path

MAGIC, VERSION, HEADER_BYTES = 20240520, 1, 1024
LLAMA_MAGIC, GPT2_IDS = 20240801, 50257
TOKEN = np.dtype("<u2")
BLOCK_TOKENS = 1 << 20
SAMPLES, SAMPLE_TOKENS = 16, 4096  # checkpoints hold fingerprints, so these must never change
_TOKENIZE = "python -m speedrun.data.tokenize_text"


@dataclass(frozen=True)
class Shard:
    path: Path
    tokens: int

    @cached_property
    def fingerprint(self) -> str:
        """A hash of stretches spread from its start to its end, which are all of a small shard. It is read once."""
        count = min(SAMPLE_TOKENS, self.tokens)
        starts = (index * (self.tokens - count) // (SAMPLES - 1) for index in range(SAMPLES))
        return hashlib.sha256(b"".join(self.read(start, count).tobytes() for start in starts)).hexdigest()[:32]

    def read(self, start: int, count: int) -> np.ndarray:
        found = np.fromfile(self.path, TOKEN, count, offset=HEADER_BYTES + start * TOKEN.itemsize)
        if len(found) != count:
            raise Refusal(f"{self.path} shrank while it was in use; restore it")
        return found

    def blocks(self) -> Iterator[np.ndarray]:
        for start in range(0, self.tokens, BLOCK_TOKENS):
            yield self.read(start, min(BLOCK_TOKENS, self.tokens - start))

    def check_ids(self, vocab_size: int) -> None:
        largest = max((int(block.max()) for block in self.blocks()), default=0)
        if largest >= vocab_size:
            raise Refusal(
                f"{self.path} holds token id {largest}, beyond vocab_size {vocab_size}; "
                f"set vocab_size to {largest + 1} or more, or use shards made for this vocabulary"
            )


def header(tokens: int) -> bytes:
    return np.array([MAGIC, VERSION, tokens], "<i4").tobytes().ljust(HEADER_BYTES, b"\0")


def write_shard(path: Path, tokens: np.ndarray) -> None:
    path.write_bytes(header(len(tokens)) + tokens.astype(TOKEN).tobytes())


def _what_else(start: bytes) -> str:
    """What a file is that does not start as a shard does, and the cure."""
    if start[:4] == LLAMA_MAGIC.to_bytes(4, "little"):
        return f"is in llm.c's Llama format, with 32-bit ids; make GPT-2 shards of its text with {_TOKENIZE}"
    # Text has no zero bytes, and compressed data has pairs of bytes beyond GPT-2's ids.
    if b"\0" in start and len(start) % 2 == 0 and 0 < np.frombuffer(start, TOKEN).max() < GPT2_IDS:
        return "is not a token shard, but looks like nanoGPT's bare tokens; docs/data.md shows how to add the header"
    return f"is not a token shard; unpack it if it is compressed, or convert text with {_TOKENIZE}"


def is_shard(path: Path) -> bool:
    """By its first bytes. A pipe is left unread."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return int.from_bytes(file.read(4), "little") in (MAGIC, LLAMA_MAGIC)


def open_shard(path: Path) -> Shard:
    with path.open("rb") as file:
        start = file.read(HEADER_BYTES)
    again = f"download it again with python -m speedrun.data.fineweb or make it again with {_TOKENIZE}"
    if not header(0)[:8].startswith(start[:8]):
        raise Refusal(f"{path} {_what_else(start)}")
    if len(start) < HEADER_BYTES:
        raise Refusal(f"{path} is cut short inside its header; {again}")
    tokens = int.from_bytes(start[8:12], "little")
    size, expected = path.stat().st_size, HEADER_BYTES + tokens * TOKEN.itemsize
    if size != expected:
        fault = "is cut short" if size < expected else "is longer than its header says"
        raise Refusal(f"{path} {fault}: {size:,} bytes where {tokens:,} tokens take {expected:,}; {again}")
    return Shard(path, tokens)


def find_shards(pattern: str) -> list[Shard]:
    """The shards that a glob matches, in name order. Brackets in the name of a folder that exists are its own."""
    path = user_path(pattern)
    root = next(parent for parent in (path, *path.parents) if os.path.exists(parent))
    matches = [root / name for name in sorted(glob.glob(str(path.relative_to(root)), root_dir=root))]
    return [open_shard(file) for file in ([path] if root == path else matches) if not file.is_dir()]
