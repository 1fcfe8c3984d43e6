"""Turn text, JSON Lines and Parquet into training and validation shards of GPT-2 tokens or of bytes.

python -m speedrun.data.tokenize_text books/ articles.jsonl.zst --out_dir data/mine
"""

import argparse
import glob
import os
import shlex
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import numpy as np
from tqdm import tqdm

from speedrun import shards
from speedrun.data import documents, tokenizer
from speedrun.data.documents import Piece
from speedrun.errors import Refusal, exit_on_refusal
from speedrun.paths import user_path

ROW_TOKENS, MOST_VAL_TOKENS = 1024, 10_485_760  # the recipe's


def jobs(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Short documents travel together."""
    job, size = [], 0
    for piece in pieces:
        job.append(piece)
        size += len(piece.text)
        if size >= documents.PIECE_CHARS // 2:
            yield job
            job, size = [], 0
    yield job


def encode(pieces: Iterable[Piece], vocabulary: tokenizer.Vocabulary, workers: int) -> Iterator[np.ndarray]:
    """Tokens in order. Threads use several cores because tiktoken releases the GIL, and only a few jobs wait."""
    with ThreadPoolExecutor(workers) as pool:
        running: deque[Future[np.ndarray]] = deque()
        for job in jobs(pieces):
            running.append(pool.submit(vocabulary.tokens, job))
            if len(running) > 2 * workers:
                yield running.popleft().result()
        yield from (job.result() for job in running)


def copy_shard(stream: BinaryIO, tokens: int, path: Path) -> None:
    with path.open("wb") as file:
        file.write(shards.header(tokens))
        for start in range(0, tokens, shards.BLOCK_TOKENS):
            file.write(stream.read(min(shards.BLOCK_TOKENS, tokens - start) * shards.TOKEN.itemsize))


def write_shards(
    blocks: Iterable[np.ndarray], out_dir: Path, val_tokens: int | None, shard_tokens: int
) -> tuple[int, int]:
    """The first val_tokens + 1 tokens validate, and the rest train. Returns the total and val_tokens.

    The split depends on the total, so the tokens wait in a file. No shard appears until all are whole.
    """
    out_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=out_dir) as stream:
        stream.writelines(block.tobytes() for block in blocks)
        total = stream.tell() // shards.TOKEN.itemsize
        if val_tokens is None:
            val_tokens = min(MOST_VAL_TOKENS, max(1, total // 20 // ROW_TOKENS) * ROW_TOKENS)
        if total <= val_tokens + 1:
            raise Refusal(
                f"the text is {total:,} tokens, and validation takes {val_tokens + 1:,}; add text or lower --val_tokens"
            )
        sizes = {"val_000000.bin": val_tokens + 1}
        for index, start in enumerate(range(val_tokens + 1, total, shard_tokens), 1):
            sizes[f"train_{index:06d}.bin"] = min(shard_tokens, total - start)
        stream.seek(0)
        with tempfile.TemporaryDirectory(prefix=".partial", dir=out_dir) as partial:
            for name, size in sizes.items():
                copy_shard(stream, size, Path(partial, name))
            for name in sizes:
                Path(partial, name).rename(out_dir / name)
    return total, val_tokens


def tokenize(arguments: argparse.Namespace) -> None:
    out_dir = arguments.out_dir
    for name in ("val_tokens", "shard_tokens", "workers"):
        if (value := getattr(arguments, name)) is not None and not 0 < value < 2**31:
            raise Refusal(f"--{name} is {value}; it must be from 1 to {2**31 - 1}")
    if any(out_dir.glob("train_*.bin")) or any(out_dir.glob("val_*.bin")):
        raise Refusal(f"{out_dir} already holds shards; delete them, or pass another --out_dir")
    files, others = documents.find_files(arguments.paths, arguments.suffixes)
    size = sum(file.stat().st_size for file in files) if all(file.is_file() for file in files) else None
    vocabulary = tokenizer.BYTES if arguments.bytes else tokenizer.gpt2()
    starts = 0

    def counted(pieces: Iterable[Piece]) -> Iterator[Piece]:
        nonlocal starts
        for piece in pieces:
            starts += piece.starts_document
            yield piece

    with tqdm(total=size, unit="B", unit_scale=True, desc="tokenizing", delay=1) as bar:
        pieces = counted(documents.read_pieces(files, arguments.text_key, bar.update, arguments.format))
        blocks = encode(pieces, vocabulary, arguments.workers)
        try:
            total, val_tokens = write_shards(blocks, out_dir, arguments.val_tokens, arguments.shard_tokens)
        except OSError as error:
            raise Refusal(
                f"cannot write to {out_dir}: {error.strerror}; "
                "it needs 4 bytes a token for a while, so make room or pass another --out_dir"
            ) from None
    print(f"{total - starts:,} tokens in {starts:,} document(s) from {len(files):,} file(s)")
    print(f"with a separator before each: {total - val_tokens - 1:,} to train and {val_tokens + 1:,} to validate")
    if others:
        print(f"left out {others:,} file(s) with other endings; see --suffixes")
    folder = Path(glob.escape(str(out_dir)))
    flags = ["--train_files", str(folder / "train_*.bin"), "--val_files", str(folder / "val_*.bin")]
    flags += ["--val_tokens", str(val_tokens), *["--vocab_size", str(vocabulary.size)] * arguments.bytes]
    print(f"train with: {shlex.join(flags)}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("paths", nargs="+", type=user_path, help="files, compressed or not, and folders; - for standard input")
    add("--out_dir", type=user_path, required=True, help="folder for val_000000.bin and train_000001.bin onwards")
    add("--val_tokens", type=int, help="tokens to validate on (default: a twentieth, at most 10,485,760)")
    add("--shard_tokens", type=int, default=100_000_000, help="tokens in a training shard (default: %(default)s)")
    add("--bytes", action="store_true", help="make each byte a token, for a model with --vocab_size 256")
    documents.add_flags(parser)
    add("--workers", type=int, default=min(16, os.cpu_count() or 1), help="threads (default: %(default)s)")
    arguments = parser.parse_args(argv)
    with exit_on_refusal():
        tokenize(arguments)


if __name__ == "__main__":
    main()
