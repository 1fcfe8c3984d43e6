"""Text in and text out, with a tiny vocabulary from the stand-in hub."""

import codecs
import json
import random
import sys
import time
import unicodedata

import numpy as np
import psutil
import pytest
import torch

import sample
import train_gpt
from data import tokenize_text
from speedrun import documents
from speedrun.shards import find_shards
from speedrun.tokenizer import gpt2_encoding

import toy

TEXT = "In the café, naïve 東京 folk wrote <|endoftext|> on the wall.\n\n  Then they left.\n"


def stream(folder):
    shards = find_shards(f"{folder}/val_*.bin") + find_shards(f"{folder}/train_*.bin")
    return np.concatenate([shard.read(0, shard.tokens) for shard in shards]).tolist()


def expected(*texts):
    encoding = gpt2_encoding()
    return [token for text in texts for token in [encoding.eot_token, *encoding.encode_ordinary(text)]]


@pytest.fixture
def tokenize(hub, tmp_path, monkeypatch):
    def run(*arguments):
        flags = ["--out_dir", tmp_path / "out", "--val_tokens", 8, *arguments]
        monkeypatch.setattr("sys.argv", ["tokenize_text.py", *map(str, flags)])
        tokenize_text.main()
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
    out = capsys.readouterr().out
    assert f"{len(expected(TEXT, 'second')) - 2} tokens in 2 document(s)" in out and "left out 1 file" in out
    with pytest.raises(SystemExit, match="already holds shards"):
        tokenize(tmp_path / "in")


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
        (tmp_path / "a.txt").write_text("abcdefghijklmnopqrstuvw " * (megabytes * 10**6 // 24))
        flags = [tmp_path / "a.txt", "--out_dir", tmp_path / str(megabytes), "--workers", 2]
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
