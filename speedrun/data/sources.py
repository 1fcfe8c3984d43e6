"""Which files to read for the paths that a user names. Whatever is left out, or looks out of place, is said."""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from speedrun.data.compression import BLOCK_BYTES, unpack, unpacked_name
from speedrun.errors import Refusal

STDIN = Path("-")
SUFFIXES = ["txt", "md", "rst", "jsonl", "ndjson", "json.gz", "json.zst", "parquet"]
SPLIT_WORDS = {  # a file that is named for several belongs to the first
    "test": {"test", "testing", "eval", "evaluation", "holdout", "heldout"},
    "validation": {"validation", "valid", "val", "dev"},
    "train": {"train", "training"},
}
HELD_OUT = ("validation", "test")


class Found(NamedTuple):
    files: list[Path]
    validation: list[Path]  # the validation splits of the folders, when files are found for training


def say(line: str) -> None:
    print(line, file=sys.stderr)


def listed(files: Sequence[Path]) -> str:
    names = ", ".join(map(display_name, files[:3]))
    return f"{names} and {len(files) - 3:,} more" if len(files) > 3 else names


@contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    """The open file. An error while it is read becomes a refusal that names it."""
    name = display_name(path)
    try:
        with sys.stdin.buffer if path == STDIN else path.open("rb") as raw:
            yield raw
    except (Refusal, MemoryError):
        raise
    except UnicodeDecodeError:
        raise Refusal(f"{name} is not UTF-8; save it as UTF-8, or convert it with iconv -t UTF-8") from None
    except Exception as error:  # each decompressor has an error class of its own
        raise Refusal(f"cannot read {name}: {error}; check that it is whole, and what its name says") from None


def display_name(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)


def identities(file: Path) -> set[Path]:
    """Two paths that share one of these are links to one file, or compressed forms of it."""
    return {file.resolve(), file.parent.resolve() / unpacked_name(file).name}


def find_files(paths: Sequence[Path], suffixes: Sequence[str] = SUFFIXES, training: bool = False) -> Found:
    """The files named, and in name order those below the folders named.

    A folder that is laid out in splits gives its train split for training, and otherwise its validation split.
    """
    files: list[Path] = []
    validation: list[Path] = []
    names: dict[Path, Path] = {}  # the part of each file's path that may name a split
    for path in paths:
        if path != STDIN and path.is_dir():
            found = _in_folder(path, suffixes, training)
            files += found.files
            validation += found.validation
            names |= {file: file.relative_to(path) for file in found.files}
        else:
            files.append(path)
            names[path] = Path(*path.parts[-2:])
    for file in files + validation:
        if file != STDIN and not file.exists():
            raise Refusal(f"{file} is {'a link to nothing' if file.is_symlink() else 'not there'}; check the path")
    files = _without_copies(files)
    _warn_of_mixing({file: _split_of(names[file]) for file in files}, training)
    return Found(files, _without_copies(validation))


def _in_folder(folder: Path, suffixes: Sequence[str], training: bool) -> Found:
    wanted = tuple(sorted({f".{suffix.lstrip('.').lower()}" for suffix in suffixes}))
    files = []
    cards = []
    others = []
    for file in sorted(_visible_files(folder)):
        if not any(form.name.lower().endswith(wanted) for form in (file, unpacked_name(file))):
            others.append(file)
        elif file == folder / "README.md" or _is_card(file):
            cards.append(file)
        else:
            files.append(file)
    other_endings = " ".join(sorted({unpacked_name(file).suffix.lower()[1:] for file in others} - {""})[:10])
    if not files:
        aside = f", apart from {listed(cards)}" if cards else ""
        cure = f"pass --suffixes with some of: {other_endings}" if other_endings else "name the files themselves"
        raise Refusal(f"{folder} holds no file ending in {', '.join(wanted)}{aside}; {cure}")
    if others:
        say(f"note: left out {len(others):,} file(s) with other endings: {listed(others)}; see --suffixes")
    if cards:
        say(f"note: left out {listed(cards)}, as the data's description; name such a file to read it")

    splits: dict[str | None, list[Path]] = defaultdict(list)
    for file in files:
        splits[_split_of(file.relative_to(folder))].append(file)
    has_both_kinds = splits["train"] and (splits["validation"] or splits["test"])
    mostly_named = 2 * len(splits[None]) <= len(files)  # unlike articles on a train and on a test
    if not (has_both_kinds and mostly_named):
        return Found(files, [])
    held_out = "validation" if splits["validation"] else "test"
    chosen = "train" if training else held_out
    rest = sorted(set(files) - set(splits[chosen]))
    use = "trained" if training else "validated"
    say(f"note: only the {chosen} split of {folder} is {use} on, and not {listed(rest)}")
    return Found(splits[chosen], splits["validation"] if training else [])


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


def _is_card(file: Path) -> bool:
    """The hub describes a data set in a README.md that opens with YAML."""
    if file.name != "README.md" or not file.is_file():
        return False
    with file.open(encoding="utf-8-sig", errors="replace") as text:
        return text.read(4) == "---\n"


def _split_of(name: Path) -> str | None:
    """By a word in the file's name or in a folder's. A name such as train_test_split says nothing."""
    named = set()
    for part in name.parts:
        words = set(re.split(r"[-._ 0-9]+", part.lower()))
        in_part = {split for split, split_words in SPLIT_WORDS.items() if words & split_words}
        if len(in_part) == 1:
            named |= in_part
    return next((split for split in SPLIT_WORDS if split in named), None)


def _warn_of_mixing(splits: dict[Path, str | None], training: bool) -> None:
    """Files that were named one by one, as a shell's * does, are read as asked. So is a folder without clear splits."""
    is_mixed = len(set(splits.values())) > 1
    held_out = [file for file, split in splits.items() if split in HELD_OUT]
    if is_mixed and held_out:
        cure = "name only the files to train on" if training else "name only the files to validate on"
        say(f"warning: {listed(held_out)} may be held-out text, but is read with the rest; if it is, {cure}")
    cards = [file for file in splits if _is_card(file)]
    if cards and len(cards) < len(splits):
        say(f"warning: {listed(cards)} looks like a data set's card, but is read with the rest, since it was named")


def _without_copies(files: Iterable[Path]) -> list[Path]:
    """A file is read once, however many links lead to it, and however many ways it is compressed."""
    forms: dict[Path, list[Path]] = defaultdict(list)
    for file in {file.resolve(): file for file in files}.values():
        kept = forms[unpacked_name(file.absolute())]
        for other in list(kept):
            copy = _contained(file, other)
            if copy is None:
                say(f"warning: {other} and {file} hold different text, so both are read")
                continue
            say(f"note: left out {copy}, since {other if copy == file else file} has all of its text")
            if copy == file:
                break
            kept.remove(other)
        else:
            kept.append(file)
    return [file for kept in forms.values() for file in kept]


def _contained(file: Path, other: Path) -> Path | None:
    """The one whose content is the start of the other's, or `file` if they are equal. None if they differ."""
    other_blocks = _blocks(other)
    for block in _blocks(file):
        other_block = next(other_blocks, b"")
        if block != other_block:
            if other_block.startswith(block):
                return file
            return other if block.startswith(other_block) else None
    return file


def _blocks(path: Path) -> Iterator[bytes]:
    """Unpacked. All but the last are of one size."""
    with reading(path) as raw:
        stream = unpack(raw)
        while block := stream.read(BLOCK_BYTES):
            yield block
