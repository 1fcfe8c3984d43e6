"""The texts in files of records: JSON Lines, JSON arrays, CSV, TSV and Parquet. Each record is read whole."""

import csv
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, TextIO

from speedrun.errors import Refusal

if TYPE_CHECKING:
    from pyarrow import DataType

RECORD_CHARS = 32_000_000
JSON_BLOCK_CHARS = 1 << 20  # ijson scans a string anew with each block that it spans
JSON_TYPES = {dict: "an object", list: "a list", bool: "true or false"}
NOT_FINITE = re.compile(r"[:,\[]\s*-?(NaN|Infinity)\b")  # as Python's json.dump writes them
MOST_TITLE_LINES = 20
CATEGORY_ROWS = 4096


class Header(NamedTuple):
    line: str
    number: int  # of that line
    delimiter: str

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows every delimiter, as when a table is typed. It is then no part of a cell."""
        return 0 < self.line.count(self.delimiter) == self.line.count(f"{self.delimiter} ")


def _quoted(keys: Sequence[str]) -> str:
    return ", ".join(f'"{key[:40]}"' for key in keys[:20])


def _too_long(where: str) -> Refusal:
    return Refusal(f"{where} is over {RECORD_CHARS:,} characters; split that document, or give it as a text file")


def _no_text(where: str, text_key: str, holds: str | None, text_keys: Sequence[str]) -> Refusal:
    """`holds` is what stands under the key, if the key is there. `text_keys` are those that do have text."""
    cause = f'{where} has no text under "{text_key}"'
    if holds:
        cause += f", which holds {holds}"
    if not text_keys:
        return Refusal(
            f"{cause}; nothing else there is text for --text_key to name, so save each document as one string"
        )
    return Refusal(f"{cause}; pass --text_key with one of {_quoted(text_keys)}")


def _lines(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(RECORD_CHARS + 1), ""), 1):
        if len(line) > RECORD_CHARS and not line.endswith("\n"):
            raise _too_long(f"{name} line {number}")
        yield line.lstrip("\ufeff")  # files joined with cat keep their byte order marks


def _json_text(record: object, where: str, text_key: str) -> str | None:
    if not isinstance(record, dict):
        raise Refusal(f'{where} is not an object; write each document as {{"{text_key}": "..."}}')
    if text_key in record and isinstance(record[text_key], str | None):
        return record[text_key]
    holds = JSON_TYPES.get(type(record[text_key]), "a number") if text_key in record else None
    raise _no_text(where, text_key, holds, [key for key, value in record.items() if isinstance(value, str)])


def json_lines_texts(file: TextIO, name: str, text_key: str) -> Iterator[str | None]:
    for number, line in enumerate(_lines(file, name), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise Refusal(
                f"{name} line {number} is not JSON ({error.msg}); "
                "put one whole object on each line, or make the file one array of objects"
            ) from None
        yield _json_text(record, f"{name} line {number}", text_key)


def json_array_texts(file: TextIO, name: str, text_key: str) -> Iterator[str | None]:
    """An item is an object, or the text itself."""
    for number, item in enumerate(_json_items(file, name), 1):
        where = f"{name} item {number}"
        text = item if isinstance(item, str | None) else _json_text(item, where, text_key)
        if text and len(text) > RECORD_CHARS:
            raise _too_long(where)
        yield text


def _json_items(file: TextIO, name: str) -> Iterator[object]:
    """ijson is handed the blocks, so that an item without end can be refused before it fills the memory."""
    import ijson

    items = ijson.sendable_list()
    parser = ijson.items_coro(items, "item")
    finished = 0
    unfinished_chars = 0
    while True:
        block = file.read(JSON_BLOCK_CHARS)
        try:
            if block:
                parser.send(block.encode())
            else:
                parser.close()
        except (ijson.JSONError, UnicodeDecodeError) as error:  # the latter for an escape that is half a character
            reason = str(error).partition("\n")[0].rstrip(".")
            cure = "check that it is whole, and mend it there"
            if number := NOT_FINITE.search(str(error)):  # the message quotes the text around the fault
                cure = f"JSON has no {number[1]}, so write null there, or save the file as JSON Lines"
            raise Refusal(
                f"{name} is not a JSON array after {finished + len(items):,} item(s) ({reason}); {cure}"
            ) from None
        yield from items
        if not block:
            return
        finished += len(items)
        unfinished_chars = 0 if items else unfinished_chars + len(block)
        if unfinished_chars > RECORD_CHARS:
            raise _too_long(f"{name} item {finished + 1}")
        items.clear()


def table_texts(file: TextIO, name: str, text_key: str, form: str) -> Iterator[str]:
    """`form` is csv, tsv or unquoted_tsv. Rows are held to the header's width, which shows a quote gone astray."""
    csv.field_size_limit(RECORD_CHARS)
    lines = _lines(file, name)
    header = _find_header(lines, name, text_key, delimiters=",;\t|" if form == "csv" else "\t,;|")
    if header is None:
        return
    rows = csv.reader(
        itertools.chain([header.line], lines),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_NONE if form == "unquoted_tsv" else csv.QUOTE_MINIMAL,
        skipinitialspace=header.is_spaced,
        strict=True,
    )
    cure = "check that it is whole, and that cells with quotes, delimiters or line breaks are quoted"
    if form == "tsv":
        cure += ", or pass --format unquoted_tsv if its quotes are ordinary text"
    columns: list[str] = []
    column = 0
    while True:
        where = f"{name} line {header.number + rows.line_num}"
        try:
            row = next(rows, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise _too_long(where) from None
            raise Refusal(f"{where} starts a row that is not valid ({error}); {cure}") from None
        if row is None:
            return
        cells = [cell.strip() for cell in row]
        repeats_header = cells == columns and len(columns) > 1  # as in files joined with cat
        if not columns:
            columns = cells
            matching = _columns_named(text_key, columns)
            if len(matching) != 1:
                raise Refusal(f'{where} has {len(matching)} columns named "{text_key}"; it must have one')
            column = matching[0]
        elif any(cells) and not repeats_header:
            if len(row) != len(columns):
                raise Refusal(f"{where} has {len(row)} cell(s), and the header has {len(columns)}; {cure}")
            yield row[column]


def _columns_named(text_key: str, columns: Sequence[str]) -> list[int]:
    """In any case of letters, unless a column has exactly that name."""
    exact = [index for index, column in enumerate(columns) if column == text_key]
    return exact or [index for index, column in enumerate(columns) if column.casefold() == text_key.casefold()]


def _find_header(lines: Iterator[str], name: str, text_key: str, delimiters: str) -> Header | None:
    """Read up to the header, past titles, which are lines with one filled cell. None if the file is blank."""
    columns: list[str] = []  # for the refusal
    titles = 0
    for number, line in enumerate(lines, 1):
        readings = {delimiter: _filled_cells(line, delimiter) for delimiter in delimiters}
        if not all(readings.values()):  # a blank line, or a row of empty cells
            continue
        for delimiter, cells in readings.items():
            if _columns_named(text_key, cells) and (len(cells) > 1 or not titles):
                return Header(line, number, delimiter)
        widest = max(readings.values(), key=len)
        if len(widest) > len(columns):
            columns = widest
        if len(widest) > 1 or titles == MOST_TITLE_LINES:
            break
        titles += 1
    if not columns:
        return None
    choices = _quoted(columns)
    raise Refusal(f'{name} has no column "{text_key}"; pass --text_key with one of {choices}, or add a header row')


def _filled_cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells if cell.strip()]


def parquet_texts(raw: BinaryIO, name: str, text_key: str) -> Iterator[str | None]:
    from pyarrow.parquet import ParquetFile
    from pyarrow.types import is_dictionary

    if not raw.seekable():
        raise Refusal(f"{name} is a pipe, and Parquet is read from its end; give it as a file")
    # Without a buffer size, a row group is read whole.
    table = ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
    types = {field.name: field.type for field in table.schema_arrow}
    text_keys = [key for key, kind in types.items() if _holds_text(kind)]
    if text_key not in text_keys:
        raise _no_text(name, text_key, str(types[text_key]) if text_key in types else None, text_keys)
    # A page is unpacked whole, and may hold all rows of its group. So their size is checked before any is read.
    # It is that of all columns, since pyarrow aborts the process when asked about a column whose entry is damaged.
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        if group.num_rows and group.total_byte_size > group.num_rows * RECORD_CHARS:
            raise Refusal(
                f"{name} has rows of over {RECORD_CHARS:,} bytes on average in row group {index + 1}; "
                "split those documents, or give them as text files"
            )
    # A file stores a repeated text once, and a batch holds every copy, so rows come one at a time. A batch of
    # categories holds no such copies, but does hold all the categories, so there large batches are faster.
    batch_rows = CATEGORY_ROWS if is_dictionary(types[text_key]) else 1
    batches = table.iter_batches(batch_rows, columns=[text_key], use_threads=False)
    values = (value.as_py() for batch in batches for value in batch.column(0))
    number = 0
    for number, value in enumerate(values, 1):
        try:
            text = value.decode() if isinstance(value, bytes) else value
        except UnicodeDecodeError:
            raise Refusal(f'{name} row {number} has bytes under "{text_key}" that are not UTF-8 text') from None
        if text and len(text) > RECORD_CHARS:
            raise _too_long(f"{name} row {number}")
        yield text
    if number != table.metadata.num_rows:
        raise ValueError(f"it has {number:,} rows where its footer says {table.metadata.num_rows:,}")


def _holds_text(kind: "DataType") -> bool:
    """Some writers store text as bare bytes, and a column of nothing but nulls has a type of its own."""
    from pyarrow.types import is_dictionary

    if is_dictionary(kind):
        kind = kind.value_type
    return str(kind) in ("string", "large_string", "string_view", "binary", "large_binary", "binary_view", "null")
