"""Each format gives the documents that were saved in it, or a refusal that names the cause."""

import bz2
import csv
import functools
import gzip
import io
import json
import lzma
import random
import sys
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from xopen import xopen

from speedrun.data import compression, documents, records
from speedrun.errors import Refusal

import toy

TEXTS = ['She said "hello", twice; then\tleft.', "Two lines,\n\nin the café | 東京", "  indented", "007"]
ROWS = [["id", "body", "note"], *([str(number), text, ""] for number, text in enumerate(TEXTS))]


def read(path, text_key="body", **options):
    texts = []
    for piece in documents.read_pieces([path], text_key, **options):
        if piece.starts_document:
            texts.append("")
        texts[-1] += piece.text
    return texts


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def table(rows=ROWS, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


def parquet(columns, **options):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file, **options)
    return file.getvalue()


OBJECTS = [{"id": 10**30, "body": text, "more": {"body": "not this"}} for text in TEXTS]
SAVED = {
    "clean.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "bars.csv": table(delimiter="|"),
    "all quoted.CSV": table(quoting=csv.QUOTE_ALL, lineterminator="\n"),
    "excel.csv": "\ufeffsep=;\r\n" + table(delimiter=";"),
    "title.csv": table([["Notes of May", "", ""], ["body"], [], ["", "", ""], *ROWS]),
    "empty rows.csv": table([*ROWS[:2], [], ["", "", ""], ["9", " ", ""], *ROWS[2:], []]),
    "spaced header.csv": table([["id", " body ", "note"], *ROWS[1:]]),
    "capitals.csv": table([["ID", "Body", "NOTE"], *ROWS[1:]]),
    "both cases.csv": table([["Body", "body", "note"], *ROWS[1:]]),
    "typed.csv": '"id", "body"\n' + "".join('1, "{}"\n'.format(text.replace('"', '""')) for text in TEXTS),
    "commas.tsv": table(),
    "joined.csv": "\ufeff" + table(ROWS[:3]) + "\ufeff" + table([ROWS[0], *ROWS[3:]]),
    "one column.csv": table([row[1:2] for row in ROWS]),
    "clean.tsv": table(delimiter="\t"),
    "packed.tsv.gz": gzip.compress(table(delimiter="\t").encode()),
    "array.json": json.dumps(OBJECTS),
    "indented.json": "\ufeff\r\n" + json.dumps(OBJECTS, indent=2, ensure_ascii=False).replace("\n", "\r\n"),
    "strings.json": json.dumps([None, *TEXTS, ""]),
    "array.jsonl.bz2": bz2.compress(json.dumps(OBJECTS).encode()),
    "lines.json": "\n".join(map(json.dumps, OBJECTS)),
    "bytes.parquet": parquet({"body": [text.encode() for text in TEXTS]}),
    "categories.parquet": parquet({"body": pyarrow.array(TEXTS).dictionary_encode()}),
    "nested.parquet": parquet({"more": [{"a": 1, "body": "b"}] * 4, "body": pyarrow.array(TEXTS, "large_string")}),
}


@pytest.mark.parametrize("name", SAVED)
def test_records_as_people_save_them(saved, monkeypatch, name):
    monkeypatch.setattr(records, "JSON_BLOCK_CHARS", 7)
    assert read(saved(name, SAVED[name])) == TEXTS


def test_quotes_in_tsv_can_be_ordinary_text(saved):
    path = saved("a.tsv", 'id\tbody\n1\t"Go," she said.\n2\t"Stay"\n')
    with pytest.raises(Refusal, match="a.tsv line 2 starts a row that is not valid.*--format unquoted_tsv"):
        read(path)
    assert read(path, form="unquoted_tsv") == ['"Go," she said.', '"Stay"']


@pytest.mark.parametrize(("name", "content"), [("a.csv", ""), ("a.csv", "id,body\n1,\n"), ("a.json", "[]")])
def test_a_file_without_text_is_named(saved, capsys, name, content):
    path = saved(name, content)
    assert read(path) == []
    assert capsys.readouterr().err == f"warning: found no text in {path}\n"


def test_a_cell_may_be_longer_than_the_csv_modules_default_limit(saved):
    text = "word " * 40_000
    assert read(saved("a.csv", table([["body"], [text]]))) == [text]


CHAT = [{"role": "user", "content": "hello"}]
REFUSED = {
    "other.csv": ("id;text\n1;a\n", 'no column "body"; pass --text_key with one of "id", "text"'),
    "key in a row.csv": ("id,part\n1,body\n2,head\n", 'no column "body"'),
    "twice.csv": ("body,body\na,b\n", 'line 1 has 2 columns named "body"'),
    "unquoted.csv": ("Title\nid,body,note\n1,a,\n2,b, c,\n", "line 4 has 4 cell.*the header has 3"),
    "short.csv": ("id,body,note\n1,cut he", "line 2 has 2 cell"),
    "cut.csv": ('id,body\n1,a\n2,"b\nc', "line 3 starts a row that is not valid"),
    "latin.csv": ("body\ncafé".encode("latin-1"), "is not UTF-8"),
    "cut.json": ('[{"body": "a"}, {"body": "b"}', "not a JSON array after 2 item.*premature EOF"),
    "nan.json": (json.dumps([{"body": "a", "score": float("nan")}]), "JSON has no NaN, so write null"),
    "infinite.json": (json.dumps([{"body": "a", "score": -float("inf")}], indent=1), "JSON has no Infinity"),
    "nan as text.json": ('[{"body": "NaN", "score": x}]', "check that it is whole"),
    "two.json": ('["a"]\n["b"]', "not a JSON array after 1 item"),
    "other.json": ('[{"body": "a"}, {"id": 1, "text": "b"}]', 'item 2 has no text under "body"; .* one of "text"$'),
    "number.json": ("[1]", "item 1 is not an object"),
    "array.txt": ('[\n  {\n    "body": "a"}]', "looks like a JSON array; pass --format json"),
    "chat.jsonl": (json.dumps({"body": CHAT}), "which holds a list; .*save each document as one string"),
    "chat.parquet": (parquet({"body": [CHAT]}), "which holds list<.*save each document as one string"),
    "number.parquet": (parquet({"body": [1], "n": [2], "text": ["a"]}), 'which holds int64; .* one of "text"$'),
    "picture.parquet": (parquet({"body": [b"a", b"\x89PNG"]}), "row 2 has bytes .* not UTF-8"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_place_and_a_cure_that_can_work(saved, name):
    content, words = REFUSED[name]
    with pytest.raises(Refusal, match=f"{name} .*{words}"):
        read(saved(name, content))


@pytest.mark.parametrize(
    ("name", "content", "where"),
    [
        ("a.csv", 'body\na\n"' + "word\n" * 30, "line 3"),
        ("a.json", '["a", "' + "word " * 21 + '"]', "item 2"),
        ("a.json", '["a", "' + "word " * 100, "item 2"),
    ],
    ids=range(3),
)
def test_a_record_past_the_limit(saved, monkeypatch, request, name, content, where):
    request.addfinalizer(functools.partial(csv.field_size_limit, csv.field_size_limit()))  # it is the whole process's
    monkeypatch.setattr(records, "RECORD_CHARS", 100)
    monkeypatch.setattr(records, "JSON_BLOCK_CHARS", 16)
    with pytest.raises(Refusal, match=f"{name} {where} is over 100 characters"):
        read(saved(name, content))


@pytest.mark.parametrize("use_dictionary", [True, False])
def test_long_rows_of_parquet_are_refused_before_many_are_unpacked(saved, monkeypatch, use_dictionary):
    monkeypatch.setattr(records, "RECORD_CHARS", 100_000)
    path = saved("a.parquet", parquet({"body": ["a" * 400_000] * 32}, use_dictionary=use_dictionary))
    before = pyarrow.total_allocated_bytes()
    with pytest.raises(Refusal, match="over 100,000") as refusal:
        read(path)
    assert refusal.traceback  # which keeps the reader and its buffers alive
    assert pyarrow.total_allocated_bytes() - before < 4_000_000  # the rows are 12.8 MB


@pytest.mark.parametrize("ending", [".json", ".csv", ".json.xz"])
def test_records_are_streamed(saved, monkeypatch, ending):
    monkeypatch.setattr(records, "JSON_BLOCK_CHARS", 1 << 16)
    texts = ["word " * 2000] * 1000
    content = table([["body"], *zip(texts)]) if ending == ".csv" else json.dumps(texts)
    path = saved(f"a{ending}", lzma.compress(content.encode(), preset=0) if ending.endswith(".xz") else content)
    tracemalloc.start()
    try:
        count = sum(piece.starts_document for piece in documents.read_pieces([path], "body"))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert count == 1000 and peak < len(content) / 3


@pytest.mark.parametrize("piece_chars", [1, 2, 5, 13, 1000])
def test_text_is_split_at_a_separator_wherever_the_blocks_end(saved, monkeypatch, piece_chars):
    monkeypatch.setattr(documents, "PIECE_CHARS", piece_chars)
    text = "<|end|>\r\nOne <| two\r\n<|end|>\r\n\r\n<|end|><|end|> three<|<|end|>four<|end"
    assert read(saved("a.txt", text), split_at="<|end|>") == ["One <| two\n", " three<|", "four<|end"]
    assert read(saved("b.txt", "a\nb\r\n\r\n\r\nc\n"), split_at="\n\n") == ["a\nb", "c\n"]


def zstandard(content):
    """With a checksum, as the zstd command writes it."""
    zstd = sys.modules[xopen.__module__].zstd
    return zstd.compress(content, options={zstd.CompressionParameter.checksum_flag: 1})


COMPRESSORS = {"gz": gzip.compress, "zst": zstandard, "xz": lzma.compress, "bz2": bz2.compress}


@pytest.mark.parametrize("ending", COMPRESSORS)
def test_damage_in_any_stream_is_refused_or_changes_nothing(saved, monkeypatch, ending):
    monkeypatch.setattr(compression, "BLOCK_BYTES", 50)
    streams = [COMPRESSORS[ending](json.dumps({"body": text}).encode() + b"\n") for text in TEXTS]
    whole = b"".join(streams)
    assert read(saved(f"a.jsonl.{ending}", whole)) == TEXTS
    bits = random.Random(0)
    refused = 0
    for at in range(len(whole)):
        flipped = bytearray(whole)
        flipped[at] ^= 1 << bits.randrange(8)
        try:
            assert read(saved(f"a.jsonl.{ending}", flipped)) == TEXTS, at  # a time stamp, say
        except Refusal:
            refused += 1
    assert refused > len(whole) / 2
    for kept in range(1, len(streams[-1])):
        with pytest.raises(Refusal):
            read(saved(f"a.jsonl.{ending}", b"".join(streams[:-1]) + streams[-1][:kept]))


def test_padding_between_streams_of_xz_loses_nothing(saved, monkeypatch):
    monkeypatch.setattr(compression, "BLOCK_BYTES", 50)
    content = lzma.compress(b"one ") + bytes(200) + lzma.compress(b"two") + bytes(4)
    assert read(saved("a.txt.xz", content)) == ["one two"]


def test_damage_in_a_page_of_parquet_with_a_checksum(saved):
    whole = parquet({"body": TEXTS}, compression="none", write_page_checksum=True, write_statistics=False)
    assert read(saved("a.parquet", whole)) == TEXTS
    with pytest.raises(Refusal, match="cannot read .*a.parquet.*checksum"):
        read(saved("a.parquet", whole.replace(b"hello", b"jello")))


def test_damage_anywhere_in_parquet_is_refused_or_changes_nothing(saved):
    whole = parquet({"body": TEXTS}, write_page_checksum=True, row_group_size=2, store_schema=False)
    bits = random.Random(0)
    refused = 0
    for at in range(len(whole)):
        flipped = bytearray(whole)
        flipped[at] ^= 1 << bits.randrange(8)
        try:
            assert read(saved("a.parquet", flipped)) == TEXTS, at
        except Refusal:
            refused += 1
    assert refused > len(whole) / 3


def test_the_trainer_starts_without_the_libraries_that_read_text():
    libraries = {"ijson", "pyarrow", "xopen", "tiktoken", "huggingface_hub"}
    program = f"import sys, train_gpt, evaluate; print(sorted({libraries} & set(sys.modules)))"
    result = toy.finish(toy.start(sys.executable, "-c", program, env=toy.environment_with_root()))
    assert result.stdout == "[]\n", result.stderr
