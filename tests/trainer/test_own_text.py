"""Text in and text out, with a tiny vocabulary from the stand-in hub."""

import codecs
import gzip
import io
import json
import os
import random
import shlex
import sys
import time
import unicodedata

import numpy as np
import psutil
import pytest
import torch

import sample
import train_gpt
from speedrun.config import read_settings
from speedrun.data import documents, tokenize_text
from speedrun.data.tokenizer import gpt2_encoding
from speedrun.shards import find_shards

import toy

TEXT = "In the café, naïve 東京 folk wrote <|endoftext|> on the wall.\n\n  Then they left.\n"


def stream(folder):
    shards = find_shards(f"{folder}/val_*.bin") + find_shards(f"{folder}/train_*.bin")
    return np.concatenate([shard.read(0, shard.tokens) for shard in shards]).tolist()


def expected(*texts):
    encoding = gpt2_encoding()
    return [token for text in texts for token in [encoding.eot_token, *encoding.encode_ordinary(text)]]


@pytest.fixture
def tokenize(hub, tmp_path):
    def run(*arguments):
        flags = ["--out_dir", tmp_path / "out", "--val_tokens", 8, *arguments]
        tokenize_text.main(list(map(str, flags)))
        return stream(tmp_path / "out")

    return run


SAVED_AS = {
    "clean": str.encode,
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\t\n".encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text).encode(),
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_files_as_people_save_them(tokenize, tmp_path, saved_as):
    records = [{"text": TEXT, "id": 1}, {"text": " "}, {"text": "a\r\nb\u2028c"}]
    lines = "\n" + "\n\n".join(json.dumps(record, ensure_ascii=False) for record in records) + "\n \n"
    (tmp_path / "a.txt").write_bytes(SAVED_AS[saved_as](TEXT))
    (tmp_path / "b.jsonl").write_bytes(SAVED_AS[saved_as](lines))
    tokens = tokenize(tmp_path / "a.txt", tmp_path / "b.jsonl")
    assert tokens == expected(TEXT, TEXT, "a\nb\u2028c")
    assert tokens.count(gpt2_encoding().eot_token) == 3  # the one written out in TEXT stays text


def test_folders_and_shard_sizes(tokenize, tmp_path, capsys):
    files = {"b.md": "second", "a/z.TXT": TEXT, "blank.txt": "\n", ".git/x.txt": "hidden", "c.png": "picture"}
    for name, text in files.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_text(text)
    assert tokenize(tmp_path / "in", tmp_path / "in" / "b.md", "--shard_tokens", 30) == expected(TEXT, "second")
    assert [shard.tokens for shard in find_shards(f"{tmp_path}/out/*")][::3] == [30, 9]
    printed = capsys.readouterr()
    assert f"{len(expected(TEXT, 'second')) - 2} tokens in 2 document(s)" in printed.out
    assert f"left out 1 file(s) with other endings: {tmp_path}/in/c.png" in printed.err
    with pytest.raises(SystemExit, match="already holds shards"):
        tokenize(tmp_path / "in")


def write_texts(path, texts):
    """In the format and with the compression that the name says."""
    import pyarrow.parquet
    from xopen import xopen

    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.table({"id": range(len(texts)), "text": texts}), path)
        return
    for text in texts:  # in several frames, as files that were joined with cat are
        with xopen(path, "at", threads=0) as file:
            file.write(json.dumps({"text": text}) + "\n" if ".json" in path.name else text or "")


@pytest.mark.parametrize("name", ["a.txt.gz", "a.md.zst", "a.json.gz", "a.jsonl.zst", "a.jsonl.xz", "a.parquet"])
def test_corpora_as_they_come(tokenize, tmp_path, name):
    (tmp_path / "in").mkdir()
    write_texts(tmp_path / "in" / name, [TEXT, None, "", "a\r\nb"])
    texts = [TEXT + "a\nb"] if ".txt" in name or ".md" in name else [TEXT, "a\nb"]
    assert tokenize(tmp_path / "in") == expected(*texts)


@pytest.mark.parametrize(
    ("content", "flags", "text"),
    [
        (TEXT.encode(), [], TEXT),
        (gzip.compress(json.dumps({"text": TEXT}).encode()), ["--format", "jsonl"], TEXT),
        (b'{"text": "as it stands"}', ["--format", "text"], '{"text": "as it stands"}'),
        (b'{\n "text": "not one line"\n}', [], '{\n "text": "not one line"\n}'),
    ],
    ids=range(4),
)
def test_standard_input(tokenize, monkeypatch, content, flags, text):
    reading, writing = os.pipe()
    os.write(writing, content)
    os.close(writing)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(open(reading, "rb")))
    assert tokenize("-", *flags) == expected(text)


def test_linked_folders_are_followed_and_nothing_is_read_twice(tokenize, tmp_path):
    for name in ("in/a.txt", "in/a.txt.gz", "elsewhere/b.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_texts(tmp_path / name, [TEXT + name.split(".")[0]])
    for link, target in {"in/one": "elsewhere", "in/two": "elsewhere", "elsewhere/back": "in", "in/c.txt": "x"}.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    with pytest.raises(SystemExit, match="c.txt is a link to nothing"):
        tokenize(tmp_path / "in")
    (tmp_path / "in/c.txt").unlink()
    assert tokenize(tmp_path / "in") == expected(TEXT + "in/a", TEXT + "elsewhere/b")


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_million_blank_lines(tokenize, tmp_path, name):
    text, margin = "first" + "\n" * 1_100_000 + "last\n", "\n" * 1_100_000 * (name == "a.txt")
    write_texts(tmp_path / name, [margin + text + margin])
    assert gpt2_encoding().decode(tokenize(tmp_path / name)[1:]) == text


@pytest.mark.parametrize(("name", "where"), [("a.jsonl.gz", "line 2"), ("a.parquet", "row 2")])
def test_a_record_past_the_limit_or_without_its_key(tokenize, tmp_path, monkeypatch, name, where):
    monkeypatch.setattr("speedrun.data.records.RECORD_CHARS", 100)
    write_texts(tmp_path / name, ["a", "a" * 101, "a", "a"])
    with pytest.raises(SystemExit, match=f"{name} {where} is over 100 characters"):
        tokenize(tmp_path / name)
    for key in ("id", "body"):
        with pytest.raises(SystemExit, match=f'no text under "{key}".*--text_key'):
            tokenize(tmp_path / name, "--text_key", key)


def test_a_full_disk_is_named(tokenize, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text(TEXT)
    monkeypatch.setattr("tempfile.TemporaryFile", lambda dir: open("/dev/full", "wb"))
    with pytest.raises(SystemExit, match=f"cannot write to {tmp_path}/out: No space left on device.*make room"):
        tokenize(tmp_path / "a.txt")
    assert not list((tmp_path / "out").iterdir())


def test_the_printed_flags_train_on_bytes_in_an_odd_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a [1].txt").write_text(TEXT)
    tokenize_text.main(["~/a [1].txt", "--out_dir=~/books [2024]*", "--bytes", "--val_tokens", "8"])
    flags = shlex.split(capsys.readouterr().out.partition("train with:")[2])
    settings = read_settings(train_gpt.Settings, [*flags, "--seq_len", "8"])
    (val,), (train,) = find_shards(settings.val_files), find_shards(settings.train_files)
    assert bytes([*val.read(0, 9), *train.read(0, train.tokens)]) == b"\0" + TEXT.encode()
    assert (settings.vocab_size, val.path.parent) == (256, tmp_path / "books [2024]*")


def test_cutting_a_file_into_pieces_changes_no_token(tokenize, tmp_path, monkeypatch):
    text = (
        "a"
        + "".join(random.Random(0).choices(["the", " ", " ", "\n", "\n", "\t", "é", "'s", "in", ".", "\x1c"], k=5000))
        + "z"
    )
    (tmp_path / "a.txt").write_text(text)
    monkeypatch.setattr(documents, "PIECE_CHARS", 7)
    assert tokenize(tmp_path / "a.txt", "--workers", 3) == expected(text)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", "café".encode("latin-1"), "a.txt is not UTF-8"),
        ("a.txt", "text".encode("utf-16"), "a.txt is not UTF-8"),
        ("a.txt", "plain text".encode("utf-16-le"), "a.txt is not UTF-8.*UTF-16"),
        ("a.txt", "простой текст".encode("utf-16-be"), "a.txt is not UTF-8.*UTF-16"),
        ("a.jsonl", '{"text": "é"}'.encode("utf-16-le"), "a.jsonl is not UTF-8.*UTF-16"),
        ("a.txt", b'\n{"id": 1, "text": "a"}\r\n{"text": "b"}', "a.txt looks like JSON Lines; pass --format jsonl"),
        pytest.param("a.txt", json.dumps({"text": "a " * 40000}).encode(), "looks like JSON", id="long line"),
        pytest.param("a.txt.gz", gzip.compress(TEXT.encode(), mtime=0)[:-12], "cannot read .*a.txt.gz", id="cut gz"),
        ("a.txt.zst", b"not what it says", "cannot read .*a.txt.zst"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1", "cannot read .*a.parquet"),
        ("a.txt", b"PAR1\x15\x04", "a.txt is Parquet"),
        ("a.jsonl", b'{"text": ["a"]}', "line 1 has no text"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "a.jsonl line 2 is not JSON"),
        ("a.jsonl", b'{"body": "a"}', "line 1 has no text.*--text_key"),
        ("a.txt", b"tiny", "add text"),
        ("a.pdf", b"", "--suffixes"),
    ],
)
def test_bad_text_is_named_and_leaves_no_shard(tokenize, tmp_path, name, content, words):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / name).write_bytes(content)
    with pytest.raises(SystemExit, match=words):
        tokenize(tmp_path / "in")
    assert not list(tmp_path.glob("out/*"))


def test_memory_stays_flat_at_ten_times_the_input(hub, tmp_path):
    peaks = []
    for megabytes in (2, 20):
        paths = [tmp_path / f"{megabytes}{suffix}" for suffix in (".txt", ".txt.gz", ".jsonl.zst")]
        for path in paths:
            write_texts(path, ["abcdefghijklmnopqrstuvw " * 2778] * (5 * megabytes))
        flags = [*paths, "--out_dir", tmp_path / str(megabytes), "--workers", 2]
        process = toy.start(sys.executable, toy.ROOT / "data" / "tokenize_text.py", *flags, env=hub.env)
        watched, peak = psutil.Process(process.pid), 0
        while process.poll() is None:
            peak = max(peak, watched.memory_info().rss)
            time.sleep(0.01)
        assert process.returncode == 0, process.communicate()[1]
        peaks.append(peak)
        (train,), (val,) = (find_shards(f"{tmp_path}/{megabytes}/{kind}_*.bin") for kind in ("train", "val"))
        assert val.tokens % 1024 == 1 and val.tokens == pytest.approx(train.tokens / 19, rel=0.02)
    assert peaks[1] - peaks[0] < 12e6  # the extra text is 18 MB, and its tokens 36


def biased_model(path, vocab_size, biases):
    weights = train_gpt.GPT(
        train_gpt.Settings(**toy.TINY | {"vocab_size": vocab_size}, compile=False), None
    ).state_dict()
    for ids, bias in biases:
        weights["proj.bias"][ids] = bias
    torch.save(weights, path)
    return str(path)


@pytest.mark.parametrize("options", [["--temperature", "0"], ["--top_k", "0", "--temperature", "0.5"]])
def test_a_padding_id_is_never_sampled(hub, tmp_path, capsys, options):
    encoding = gpt2_encoding()
    biases = [(slice(encoding.n_vocab, None), 1000), (encoding.encode_ordinary(" the"), 20)]
    sample.main(
        [biased_model(tmp_path / "a.pt", 320, biases), "--prompt", "é <|endoftext|>", "--tokens", "5", *options]
    )
    assert capsys.readouterr().out == "é <|endoftext|> the the the the the\n"


def test_sampling_bytes_and_stopping_at_a_documents_end(tmp_path, capsys):
    sample.main([biased_model(tmp_path / "a.pt", 256, [(ord("x"), 1000)]), "--tokens", "3"])
    sample.main([biased_model(tmp_path / "b.pt", 256, [(0, 1000)]), "--prompt", "end"])
    assert capsys.readouterr().out == "xxx\nend\n"
    with pytest.raises(SystemExit, match="--temperature is -1"):
        sample.main([str(tmp_path / "a.pt"), "--temperature", "-1"])


def test_from_text_through_training_to_text(tokenize, hub, tmp_path):
    (tmp_path / "a.txt").write_text("the café!" * 200)
    tokenize(tmp_path / "a.txt")
    settings = toy.TINY | toy.files(tmp_path / "out") | {"vocab_size": 320, "val_tokens": 8, "steps": 12}
    toy.train_here(settings | {"compile": False})
    flags = ["--prompt", "the c", "--tokens", 12, "--temperature", 0]
    result = toy.finish(toy.start(sys.executable, toy.ROOT / "sample.py", settings["out_dir"], *flags, env=hub.env))
    assert result.stdout == "the café!the café!\n", result.stderr
