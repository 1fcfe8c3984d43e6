"""Read files of any format as a stream of documents, a piece of bounded size at a time."""

import argparse
import codecs
import io
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import BinaryIO, NamedTuple, TextIO

from speedrun.data import records
from speedrun.data.compression import unpack, unpacked_name
from speedrun.data.sources import SUFFIXES, display_name, listed, reading, say
from speedrun.errors import Refusal

PIECE_CHARS = 1 << 16
UNBROKEN_CHARS = 1 << 17  # a longer word or gap is cut where it stands, as tiktoken overflows on a million
TEXT_KEY = "text"
END_MARK = "<|endoftext|>"
FORMATS = ["text", "json", "jsonl", "csv", "tsv", "unquoted_tsv", "parquet"]
FORMAT_OF_SUFFIX = {
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
}
# GPT-2 has no token that runs from a word into the white space after it, so a cut there changes no token.
UP_TO_LAST_WORD_END = re.compile(r".*\S(?=[ \t\n])", re.DOTALL)
LINE_OF_JSON = re.compile(r'\{ *"[^"\n]*" *:[^\n]*(\}[ \t]*\n|\Z)')
ARRAY_OF_OBJECTS = re.compile(r'\[\s*\{\s*"[^"\n]*"\s*:')
CONTROL_BYTE = re.compile(rb"[\0-\x08\x0e-\x1a]")


class Piece(NamedTuple):
    text: str
    starts_document: bool


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--format", choices=FORMATS, help="of every input (default: as each file's name says)")
    add("--text_key", default=TEXT_KEY, help="the text's key in JSON, or its column in a table (default: %(default)s)")
    add("--suffixes", nargs="+", default=SUFFIXES, help=f"files to read in folders (default: {' '.join(SUFFIXES)})")
    add("--split_at", metavar="SEPARATOR", help=f"end a document of a text file at each of these, such as '{END_MARK}'")


def format_of(path: Path, form: str | None) -> str | None:
    """`form` if it is given, or else what the name says. None is read as text, unless it looks like something else."""
    return form or FORMAT_OF_SUFFIX.get(unpacked_name(path).suffix.lower())


def require_flags_to_apply(files: Sequence[Path], text_key: str, form: str | None, split_at: str | None) -> None:
    """A flag that no input can use shows that the files would not be read as the user expects."""
    is_text = [format_of(file, form) in (None, "text") for file in files]
    if text_key != TEXT_KEY and not files:
        raise Refusal(f"--text_key {text_key} does not apply to shards; leave the flag out")
    if text_key != TEXT_KEY and all(is_text):
        raise Refusal(
            f"--text_key {text_key} does not apply, since {display_name(files[0])} is read as plain text; "
            "pass --format csv, tsv, json or parquet, or leave the flag out"
        )
    if split_at is not None and not any(is_text):
        raise Refusal("--split_at applies to plain text, and no input is that; leave the flag out")
    if split_at == "":
        raise Refusal("--split_at is empty; give the text that stands between documents, such as '<|endoftext|>'")


def read_pieces(
    files: Iterable[Path],
    text_key: str,
    advance: Callable[[int], object] | None = None,
    form: str | None = None,
    split_at: str | None = None,
) -> Iterator[Piece]:
    """A record is one document. So is a text file, or each of its parts between two of `split_at`.

    `advance` is told of the bytes read. `form` is one of FORMATS; by default a file's name tells.
    """
    blank = []
    for path in files:
        is_blank = True
        with reading(path) as raw:
            done = 0
            for document in _documents(raw, display_name(path), format_of(path, form), text_key, split_at):
                for piece in _pieces(document):
                    yield piece
                    is_blank = False
                    if advance:
                        position = raw.tell() if raw.seekable() else done + len(piece.text)
                        advance(position - done)
                        done = position
        if is_blank:
            blank.append(path)
    if blank:
        say(f"warning: found no text in {listed(blank)}")


def _documents(
    raw: BinaryIO, name: str, form: str | None, text_key: str, split_at: str | None
) -> Iterator[Iterable[str]]:
    if form == "parquet":
        yield from _record_documents(records.parquet_texts(raw, name, text_key))
        return
    stream = unpack(raw)
    head = stream.peek(4096)[:4096]
    _require_text(head, name)
    file = io.TextIOWrapper(stream, "utf-8-sig")
    if form in (None, "text"):
        blocks = _text_blocks(file, name, may_be_json=form is None)
        parts = _split(blocks, split_at) if split_at else [blocks]
        yield from (_trimmed(part, name) for part in parts)
    elif form in ("csv", "tsv", "unquoted_tsv"):
        yield from _record_documents(records.table_texts(file, name, text_key, form))
    elif head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["):
        yield from _record_documents(records.json_array_texts(file, name, text_key))
    else:
        yield from _record_documents(records.json_lines_texts(file, name, text_key))


def _record_documents(texts: Iterable[str | None]) -> Iterator[list[str]]:
    return ([re.sub(r"\r\n?", "\n", text)] for text in texts if text and not text.isspace())


def _require_text(head: bytes, name: str) -> None:
    """UTF-16 without a byte order mark is often valid UTF-8, with a control character in every other byte."""
    if head.startswith(b"PAR1\x15"):
        raise Refusal(f"{name} is Parquet; give it as a file whose name ends in .parquet")
    if b"\0" in head and len(CONTROL_BYTE.findall(head)) > max(1, len(head) // 10):
        raise Refusal(
            f"{name} is not UTF-8: its zero bytes suggest UTF-16, or a file that is not text; "
            "save it as UTF-8, or convert it with iconv -f UTF-16 -t UTF-8"
        )


def _text_blocks(file: TextIO, name: str, may_be_json: bool) -> Iterator[str]:
    while block := file.read(PIECE_CHARS):
        if may_be_json and (start := block.lstrip()):
            if LINE_OF_JSON.match(start):
                raise Refusal(f"{name} looks like JSON Lines; pass --format jsonl, or --format text if it is not")
            if ARRAY_OF_OBJECTS.match(start):
                raise Refusal(f"{name} looks like a JSON array; pass --format json, or --format text if it is not")
            may_be_json = False
        yield block


def _split(blocks: Iterable[str], separator: str) -> Iterator[Iterator[str]]:
    """The blocks of each part between separators. A part must be read before the next one is asked for."""

    def numbered() -> Iterator[tuple[int, str]]:
        number = 0
        rest = ""
        for block in blocks:
            *ended, rest = (rest + block).split(separator)
            yield from enumerate(ended, number)
            number += len(ended)
            certain = max(0, len(rest) - len(separator) + 1)  # what follows may be the start of a separator
            yield number, rest[:certain]
            rest = rest[certain:]
        yield number, rest

    for _, part in itertools.groupby(numbered(), key=itemgetter(0)):
        yield map(itemgetter(1), part)


def _trimmed(blocks: Iterable[str], name: str) -> Iterator[str]:
    """Without the blank lines at the start and the end."""
    started = False
    gap: list[str] = []  # the white space since the last word
    for block in blocks:
        if words := block.rstrip():
            text = "".join(gap) + words
            yield text if started else re.sub(r"\A\s*\n", "", text)
            started = True
            gap = []
        gap.append(block[len(words) :])
        if (len(gap) - 2) * PIECE_CHARS > records.RECORD_CHARS:
            raise Refusal(f"{name} has over {records.RECORD_CHARS:,} characters of white space in a row; remove them")
    if started:
        line_end, newline, _ = "".join(gap).partition("\n")
        yield line_end + newline


def _pieces(document: Iterable[str]) -> Iterator[Piece]:
    first = True
    rest = ""
    for part in document:
        for at in range(0, len(part), PIECE_CHARS):
            rest += part[at : at + PIECE_CHARS]
            match = UP_TO_LAST_WORD_END.match(rest) if len(rest) >= PIECE_CHARS else None
            if match or len(rest) > UNBROKEN_CHARS:
                cut = match.end() if match else UNBROKEN_CHARS
                yield Piece(unicodedata.normalize("NFC", rest[:cut]), first)
                first = False
                rest = rest[cut:]
    if rest:
        yield Piece(unicodedata.normalize("NFC", rest), first)
