"""Read text files, folders and JSON Lines as a stream of documents, a piece of bounded size at a time."""

import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

from speedrun.errors import Refusal

PIECE_CHARS = 1 << 16
JSON_LINES = (".jsonl", ".ndjson", ".json")
# GPT-2 has no token that runs from a word into the white space after it, so a cut there changes no token.
UP_TO_LAST_WORD_END = re.compile(r".*\S(?=[ \t\n])", re.DOTALL)


class Piece(NamedTuple):
    text: str
    starts_document: bool


def find_files(paths: Sequence[Path], suffixes: Sequence[str]) -> tuple[list[Path], int]:
    """The files named, and in name order those below the folders named; and how many had another suffix."""
    wanted = {f".{suffix.lstrip('.').lower()}" for suffix in suffixes}
    files, others = [], 0
    for path in paths:
        if path.is_dir():
            visible = (
                file for file in path.rglob("*") if not any(part[0] == "." for part in file.relative_to(path).parts)
            )
            below = sorted(file for file in visible if file.is_file())
            matching = [file for file in below if file.suffix.lower() in wanted]
            if not matching:
                raise Refusal(
                    f"{path} holds no file ending in {', '.join(sorted(wanted))}; name others with --suffixes"
                )
            files += matching
            others += len(below) - len(matching)
        elif path.is_file():
            files.append(path)
        else:
            raise Refusal(f"{path} is not a file or a folder; check the path")
    return list({file.resolve(): file for file in files}.values()), others


def read_pieces(files: Iterable[Path], text_key: str, advance: Callable[[int], object]) -> Iterator[Piece]:
    """A text file is one document, and so is a line of JSON. `advance` is told of the bytes read."""
    for path in files:
        try:
            with path.open(encoding="utf-8-sig") as file:
                is_json = path.suffix.lower() in JSON_LINES
                done = 0
                for piece in _json_pieces(file, path, text_key) if is_json else _text_pieces(file):
                    yield piece._replace(text=unicodedata.normalize("NFC", piece.text))
                    position = os.lseek(file.fileno(), 0, os.SEEK_CUR)
                    advance(position - done)
                    done = position
        except UnicodeDecodeError:
            raise Refusal(f"{path} is not UTF-8; save it as UTF-8, or convert it with iconv -t UTF-8") from None


def _text_pieces(file: TextIO) -> Iterator[Piece]:
    """Without the blank lines at the file's start and end."""
    first, rest = True, ""
    while block := file.read(PIECE_CHARS):
        rest = re.sub(r"\A\s*\n", "", rest + block) if first else rest + block
        match = UP_TO_LAST_WORD_END.match(rest)
        if match or len(rest) > 16 * PIECE_CHARS:  # a megabyte without a space is cut where it stands
            cut = match.end() if match else len(rest)
            yield Piece(rest[:cut], first)
            first, rest = False, rest[cut:]
    if rest.strip() or not first:
        line_end = rest.find("\n", len(rest.rstrip()))
        yield Piece(rest if line_end < 0 else rest[: line_end + 1], first)


def _json_pieces(file: TextIO, path: Path, text_key: str) -> Iterator[Piece]:
    for number, line in enumerate(file, 1):
        line = line.lstrip("\ufeff")  # files joined with cat keep their byte order marks
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise Refusal(
                f"{path} line {number} is not JSON ({error.msg}); put one whole object on each line"
            ) from None
        text = record.get(text_key) if isinstance(record, dict) else None
        if not isinstance(text, str):
            raise Refusal(
                f'{path} line {number} has no text under "{text_key}"; mend it, or name the key with --text_key'
            )
        if text.strip():
            yield Piece(re.sub(r"\r\n?", "\n", text), True)
