"""Read text, JSON Lines and Parquet as a stream of documents, a piece of bounded size at a time."""

import argparse
import io
import json
import os
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

from speedrun.errors import Refusal

PIECE_CHARS = 1 << 16
UNBROKEN_CHARS = 1 << 17  # a longer word or gap is cut where it stands, as tiktoken overflows on a million
RECORD_CHARS = 32_000_000  # the most in a line of JSON or a row of Parquet, which are read whole
STDIN = Path("-")
FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".parquet": "parquet"}
SUFFIXES = ["txt", "md", "rst", "jsonl", "ndjson", "json.gz", "json.zst", "parquet"]
COMPRESSED = (".gz", ".zst", ".xz", ".bz2")
# GPT-2 has no token that runs from a word into the white space after it, so a cut there changes no token.
UP_TO_LAST_WORD_END = re.compile(r".*\S(?=[ \t\n])", re.DOTALL)
LINE_OF_JSON = re.compile(r'\{ *"[^"\n]*" *:[^\n]*(\}[ \t]*\n|\Z)')
CONTROL_BYTE = re.compile(rb"[\0-\x08\x0e-\x1a]")


class Piece(NamedTuple):
    text: str
    starts_document: bool


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--format", choices=["text", "jsonl", "parquet"], help="of every input (default: as each file's name says)")
    add("--text_key", default="text", help="the text's key in JSON Lines, or column in Parquet (default: %(default)s)")
    add("--suffixes", nargs="+", default=SUFFIXES, help=f"files to read in folders (default: {' '.join(SUFFIXES)})")


def unpacked(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSED else path


def find_files(paths: Sequence[Path], suffixes: Sequence[str] = SUFFIXES) -> tuple[list[Path], int]:
    """The files named, and in name order those below the folders named; and how many had another suffix."""
    wanted = tuple(sorted({f".{suffix.lstrip('.').lower()}" for suffix in suffixes}))
    files, others = [], 0
    for path in paths:
        if path != STDIN and path.is_dir():
            below = set(_visible_files(path))
            below -= {file for file in below if file != unpacked(file) in below}  # the same text twice
            matching = [
                file for file in below if any(form.name.lower().endswith(wanted) for form in (file, unpacked(file)))
            ]
            if not matching:
                raise Refusal(f"{path} holds no file ending in {', '.join(wanted)}; name others with --suffixes")
            files += sorted(matching)
            others += len(below) - len(matching)
        else:
            files.append(path)
    for file in files:
        if file != STDIN and not file.exists():
            raise Refusal(f"{file} is {'a link to nothing' if file.is_symlink() else 'not there'}; check the path")
    return list({file.resolve(): file for file in files}.values()), others


def _visible_files(top: Path) -> Iterator[Path]:
    """Through linked folders too, each once."""

    def fail(error: OSError) -> None:
        raise error

    seen = set()
    for folder, folders, names in os.walk(top, onerror=fail, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if name[0] != ".")
        paths = (Path(folder, name) for name in names if name[0] != ".")
        yield from (path for path in paths if path.is_file() or not path.exists())


def read_pieces(
    files: Iterable[Path], text_key: str, advance: Callable[[int], object] = int, form: str | None = None
) -> Iterator[Piece]:
    """A text file is one document, and so is a line of JSON or a row of Parquet.

    `advance` is told of the bytes read. `form` is text, jsonl or parquet; by default a file's name tells.
    """
    for path in files:
        name = "standard input" if path == STDIN else str(path)
        try:
            with sys.stdin.buffer if path == STDIN else path.open("rb") as raw:
                done = 0
                for document in _documents(raw, name, form or FORMATS.get(unpacked(path).suffix.lower()), text_key):
                    for piece in _pieces(document):
                        yield piece
                        position = raw.tell() if raw.seekable() else done + len(piece.text)
                        advance(position - done)
                        done = position
        except Refusal:
            raise
        except UnicodeDecodeError:
            raise Refusal(f"{name} is not UTF-8; save it as UTF-8, or convert it with iconv -t UTF-8") from None
        except Exception as error:  # each decompressor has an error class of its own
            raise Refusal(f"cannot read {name}: {error}; check that it is whole, and what its name says") from None


def _documents(raw: BinaryIO, name: str, form: str | None, text_key: str) -> Iterator[Iterable[str]]:
    from xopen import xopen

    if form == "parquet":
        records = _parquet_texts(raw, name, text_key)
    else:
        stream: Any = xopen(raw, "rb", threads=0)
        _require_text(stream.peek(4096)[:4096], name)
        file = io.TextIOWrapper(stream, "utf-8-sig")
        if form != "jsonl":
            yield _trimmed_text(file, name, may_be_json=form is None)
            return
        records = _json_texts(file, name, text_key)
    yield from ([re.sub(r"\r\n?", "\n", text)] for text in records if text and not text.isspace())


def _require_text(head: bytes, name: str) -> None:
    """UTF-16 without a byte order mark is often valid UTF-8, with a control character in every other byte."""
    if head.startswith(b"PAR1\x15"):
        raise Refusal(f"{name} is Parquet; give it as a file whose name ends in .parquet")
    if b"\0" in head and len(CONTROL_BYTE.findall(head)) > max(1, len(head) // 10):
        raise Refusal(
            f"{name} is not UTF-8: its zero bytes suggest UTF-16, or a file that is not text; "
            "save it as UTF-8, or convert it with iconv -f UTF-16 -t UTF-8"
        )


def _trimmed_text(file: TextIO, name: str, may_be_json: bool) -> Iterator[str]:
    """Without the blank lines at the file's start and end."""
    started = False
    gap: list[str] = []  # the white space since the last word
    while block := file.read(PIECE_CHARS):
        if words := block.rstrip():
            if may_be_json and not started and LINE_OF_JSON.match(block.lstrip()):
                raise Refusal(f"{name} looks like JSON Lines; pass --format jsonl, or --format text if it is not")
            text = "".join(gap) + words
            yield text if started else re.sub(r"\A\s*\n", "", text)
            started, gap = True, []
        gap.append(block[len(words) :])
        if (len(gap) - 2) * PIECE_CHARS > RECORD_CHARS:
            raise Refusal(f"{name} has over {RECORD_CHARS:,} characters of white space in a row; remove them")
    if started:
        yield "".join("".join(gap).partition("\n")[:2])


def _too_long(where: str) -> Refusal:
    return Refusal(f"{where} is over {RECORD_CHARS:,} characters; split that document, or give it as a text file")


def _json_texts(file: TextIO, name: str, text_key: str) -> Iterator[str | None]:
    for number, line in enumerate(iter(lambda: file.readline(RECORD_CHARS + 1), ""), 1):
        if len(line) > RECORD_CHARS and not line.endswith("\n"):
            raise _too_long(f"{name} line {number}")
        line = line.lstrip("\ufeff")  # files joined with cat keep their byte order marks
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise Refusal(
                f"{name} line {number} is not JSON ({error.msg}); put one whole object on each line"
            ) from None
        if not (isinstance(record, dict) and isinstance(record.get(text_key, 0), str | None)):
            raise Refusal(
                f'{name} line {number} has no text under "{text_key}"; mend it, or name the key with --text_key'
            )
        yield record[text_key]


def _parquet_texts(raw: BinaryIO, name: str, text_key: str) -> Iterator[str | None]:
    from pyarrow.parquet import ParquetFile

    if not raw.seekable():
        raise Refusal(f"{name} is a pipe, and Parquet is read from its end; give it as a file")
    table = ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)  # or a row group is read whole
    columns = table.schema_arrow.names
    no_text = Refusal(f'{name} has no text under "{text_key}"; name one of {", ".join(columns)} with --text_key')
    if text_key not in columns:
        raise no_text
    batches = table.iter_batches(32, columns=[text_key], use_threads=False)
    for number, text in enumerate((value.as_py() for batch in batches for value in batch[text_key]), 1):
        if not isinstance(text, str | None):
            raise no_text
        if len(text or "") > RECORD_CHARS:
            raise _too_long(f"{name} row {number}")
        yield text


def _pieces(document: Iterable[str]) -> Iterator[Piece]:
    first, rest = True, ""
    for part in document:
        for at in range(0, len(part), PIECE_CHARS):
            rest += part[at : at + PIECE_CHARS]
            match = UP_TO_LAST_WORD_END.match(rest) if len(rest) >= PIECE_CHARS else None
            if match or len(rest) > UNBROKEN_CHARS:
                cut = match.end() if match else UNBROKEN_CHARS
                yield Piece(unicodedata.normalize("NFC", rest[:cut]), first)
                first, rest = False, rest[cut:]
    if rest:
        yield Piece(unicodedata.normalize("NFC", rest), first)
