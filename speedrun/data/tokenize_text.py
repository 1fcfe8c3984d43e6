"""Turn text, JSON, CSV and Parquet into training and validation shards of GPT-2 tokens or of bytes.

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
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from tqdm import tqdm

from speedrun import shards
from speedrun.data import documents, sources, tokenizer
from speedrun.data.documents import END_MARK, Piece
from speedrun.errors import Refusal, exit_on_refusal
from speedrun.paths import user_path

ROW_TOKENS, MOST_VAL_TOKENS = 1024, 10_485_760  # the recipe's


class Split(NamedTuple):
    validation: int  # tokens in the validation shards
    training: int  # tokens in the training shards
    val_tokens: int  # that a run predicts when it validates


@dataclass
class Tally:
    documents: int = 0
    end_marks: int = 0

    def count(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        for piece in pieces:
            self.documents += piece.starts_document
            self.end_marks += piece.text.count(END_MARK)
            yield piece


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


def write_stream(stream: BinaryIO, blocks: Iterable[np.ndarray]) -> int:
    """Append tokens to the stream, and count them."""
    start = stream.tell()
    stream.writelines(block.tobytes() for block in blocks)
    return (stream.tell() - start) // shards.TOKEN.itemsize


def default_val_tokens(available: int) -> int:
    """In whole rows, and at least one."""
    return min(MOST_VAL_TOKENS, max(1, available // ROW_TOKENS) * ROW_TOKENS)


def split_one_text(total: int, val_tokens: int | None) -> Split:
    """The first val_tokens + 1 tokens validate, and the rest train."""
    val_tokens = val_tokens or default_val_tokens(total // 20)
    if total <= val_tokens + 1:
        raise Refusal(
            f"the text is {total:,} tokens, and validation takes {val_tokens + 1:,}; add text or lower --val_tokens"
        )
    return Split(validation=val_tokens + 1, training=total - val_tokens - 1, val_tokens=val_tokens)


def split_two_texts(validation: int, training: int, val_tokens: int | None) -> Split:
    """All of the validation text is kept, even if a run validates only on its start."""
    val_tokens = val_tokens or default_val_tokens(validation - 1)
    if validation <= val_tokens:
        raise Refusal(
            f"the validation text is {validation:,} tokens, and validation takes {val_tokens + 1:,}; "
            "give more with --val_paths, or lower --val_tokens"
        )
    if not training:
        raise Refusal("the files to train on hold no text; check them, and --text_key")
    return Split(validation, training, val_tokens)


def shard_sizes(split: Split, shard_tokens: int) -> dict[str, int]:
    """By file name, in the order of the stream. The first validation shard holds all that a run validates on."""
    sizes = {}
    val_shard_tokens = max(shard_tokens, split.val_tokens + 1)
    for index, start in enumerate(range(0, split.validation, val_shard_tokens)):
        sizes[f"val_{index:06d}.bin"] = min(val_shard_tokens, split.validation - start)
    for index, start in enumerate(range(0, split.training, shard_tokens), 1):
        sizes[f"train_{index:06d}.bin"] = min(shard_tokens, split.training - start)
    return sizes


def write_shards(
    training: Iterable[np.ndarray],
    validation: Iterable[np.ndarray] | None,
    out_dir: Path,
    val_tokens: int | None,
    shard_tokens: int,
) -> Split:
    """The split depends on the totals, so the tokens wait in a file. No shard appears until all are whole."""
    out_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=out_dir) as stream:
        if validation is None:
            split = split_one_text(write_stream(stream, training), val_tokens)
        else:
            held_out = write_stream(stream, validation)
            split = split_two_texts(held_out, write_stream(stream, training), val_tokens)
        sizes = shard_sizes(split, shard_tokens)
        stream.seek(0)
        with tempfile.TemporaryDirectory(prefix=".partial", dir=out_dir) as partial:
            for name, size in sizes.items():
                copy_shard(stream, size, Path(partial, name))
            for name in sizes:
                Path(partial, name).rename(out_dir / name)
    return split


def choose_files(arguments: argparse.Namespace) -> sources.Found:
    """To train on, and to validate on. No file is in both, in any compression."""
    training, validation = sources.find_files(arguments.paths, arguments.suffixes, training=True)
    if arguments.val_paths:
        validation = sources.find_files(arguments.val_paths, arguments.suffixes).files
    held_out = {name for file in validation for name in sources.identities(file)}
    shared = [file for file in training if held_out & sources.identities(file)]
    if len(shared) == len(training):
        raise Refusal(f"{sources.listed(shared)} cannot be both trained and validated on; give other --val_paths")
    if shared:
        sources.say(f"note: {sources.listed(shared)} is validated on, so it is not trained on")
    return sources.Found([file for file in training if file not in shared], validation)


def tokenize(arguments: argparse.Namespace) -> None:
    out_dir = arguments.out_dir
    for name in ("val_tokens", "shard_tokens", "workers"):
        if (value := getattr(arguments, name)) is not None and not 0 < value < 2**31:
            raise Refusal(f"--{name} is {value}; it must be from 1 to {2**31 - 1}")
    if any(out_dir.glob("train_*.bin")) or any(out_dir.glob("val_*.bin")):
        raise Refusal(f"{out_dir} already holds shards; delete them, or pass another --out_dir")
    train_files, val_files = choose_files(arguments)
    files = train_files + val_files
    documents.require_flags_to_apply(files, arguments.text_key, arguments.format, arguments.split_at)
    size = sum(file.stat().st_size for file in files) if all(file.is_file() for file in files) else None
    vocabulary = tokenizer.BYTES if arguments.bytes else tokenizer.gpt2()
    tally = Tally()

    with tqdm(total=size, unit="B", unit_scale=True, desc="tokenizing", delay=1) as bar:

        def tokens_of(paths: list[Path]) -> Iterator[np.ndarray]:
            pieces = documents.read_pieces(paths, arguments.text_key, bar.update, arguments.format, arguments.split_at)
            return encode(tally.count(pieces), vocabulary, arguments.workers)

        training = tokens_of(train_files)
        validation = tokens_of(val_files) if val_files else None
        try:
            split = write_shards(training, validation, out_dir, arguments.val_tokens, arguments.shard_tokens)
        except OSError as error:
            raise Refusal(
                f"cannot write to {out_dir}: {error.strerror}; "
                "it needs 4 bytes a token for a while, so make room or pass another --out_dir"
            ) from None

    if tally.end_marks:
        sources.say(
            f"note: {END_MARK} stands {tally.end_marks:,} time(s) in the text, and is read as ordinary text; "
            f"to end a document of a text file there, pass --split_at '{END_MARK}'"
        )
    if arguments.split_at and tally.documents <= len(files):
        sources.say(f"warning: --split_at {arguments.split_at!r} gave no more documents than files; check its spelling")
    text_tokens = split.training + split.validation - tally.documents
    print(f"{text_tokens:,} tokens in {tally.documents:,} document(s) from {len(files):,} file(s)")
    print(f"with a separator before each: {split.training:,} to train and {split.validation:,} to validate")
    print(f"validation is {sources.listed(val_files) or 'the start of the text; give other text with --val_paths'}")
    folder = Path(glob.escape(str(out_dir)))
    flags = ["--train_files", str(folder / "train_*.bin"), "--val_files", str(folder / "val_*.bin")]
    flags += ["--val_tokens", str(split.val_tokens)]
    if arguments.bytes:
        flags += ["--vocab_size", str(vocabulary.size)]
    print(f"train with: {shlex.join(flags)}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("paths", nargs="+", type=user_path, help="files, compressed or not, and folders; - for standard input")
    add("--out_dir", type=user_path, required=True, help="folder for val_000000.bin and train_000001.bin onwards")
    add("--val_paths", nargs="+", type=user_path, help="files and folders to validate on, and not to train on")
    add("--val_tokens", type=int, help="to validate on (default: all of --val_paths or a twentieth, up to 10,485,760)")
    add("--shard_tokens", type=int, default=100_000_000, help="tokens in a training shard (default: %(default)s)")
    add("--bytes", action="store_true", help="make each byte a token, for a model with --vocab_size 256")
    documents.add_flags(parser)
    add("--workers", type=int, default=min(16, os.cpu_count() or 1), help="threads (default: %(default)s)")
    arguments = parser.parse_args(argv)
    with exit_on_refusal():
        tokenize(arguments)


if __name__ == "__main__":
    main()
