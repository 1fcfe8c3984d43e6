"""Reading shards, and the refusals about them."""

import lzma

import numpy as np
import pytest
import torch

from speedrun.data import batches, fineweb
from speedrun.shards import find_shards, write_shard

import toy


def where(plan):
    return [(batch.shard.path.name, batch.offset) for batch in plan]


def test_the_format(tmp_path):
    write_shard(tmp_path / "a.bin", np.array([1, 50256]))
    header = (20240520).to_bytes(4, "little") + b"\1\0\0\0\2\0\0\0"
    assert (tmp_path / "a.bin").read_bytes() == header.ljust(1024, b"\0") + b"\1\0\x50\xc4"


def test_the_rest_of_a_shard_is_dropped_as_in_the_recipe(tmp_path):
    for name, size in {"b": 21, "a": 22, "c": 5, "d": 12}.items():
        write_shard(tmp_path / name, np.arange(size))
    pattern, once = f"{tmp_path}/*", [("a", 0), ("a", 10), ("b", 0), ("d", 0)]
    plan = list(batches.plan_batches(pattern, 10, 10, repeat=True))
    assert where(plan) == (once * 3)[:10]
    for done in range(1, 11):
        position = plan[done - 1].position_after(10)
        rest = batches.plan_batches(pattern, 10, 10, repeat=True, done=done, position=position)
        assert list(rest) == plan[done:] and set(rest.shards()) == {batch.shard for batch in plan[done:]}


def test_brackets_in_a_folders_name_are_not_a_pattern(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("books [2024]/a1", "books [2024]/a2", "books [2024]/a3", "books 2/a1"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_shard(tmp_path / name, np.arange(5))
    for pattern, names in {
        "~/books [2024]/a[12]": ["books [2024]/a1", "books [2024]/a2"],
        "~/books [2024]/a3": ["books [2024]/a3"],
        "~/books [[]2024]/a1": ["books [2024]/a1"],
        "~/books [0-9]/*": ["books 2/a1"],
        "~nobody here/*": [],
        "": [],
    }.items():
        assert [shard.path for shard in find_shards(pattern)] == [tmp_path / name for name in names]


def test_a_rank_gets_its_contiguous_share(tmp_path, monkeypatch):
    write_shard(tmp_path / "a", np.arange(100))
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    _, (inputs, targets) = batches.load_batches(batches.plan_batches(f"{tmp_path}/a", 12, 2), 12, 3, toy.CPU)
    assert inputs.tolist() == [[18, 19, 20], [21, 22, 23]]
    assert torch.equal(targets, inputs + 1)


def test_validation_takes_the_first_tokens_across_shards(tmp_path):
    write_shard(tmp_path / "a", np.arange(5))
    write_shard(tmp_path / "b", np.arange(5, 50))
    assert batches.validation_rows(f"{tmp_path}/*", 8, 4, 50)[1].tolist() == [[1, 2, 3, 4], [5, 6, 7, 8]]


@pytest.mark.parametrize("name", ["train_1.bin", "val_0.bin"])
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda whole: whole[:-3], "is cut short"),
        (lambda whole: whole[:100], "is cut short inside its header"),
        (lambda whole: b"", "is cut short"),
        (lambda whole: whole * 2, "longer than its header says"),
        (lambda whole: b"Plain text. " * 200, "is not a token shard"),
        (lzma.compress, "unpack it"),
        (lambda whole: whole[1024:], "nanoGPT's bare tokens"),
        (lambda whole: np.array([20240801, 7, 150], "<i4").tobytes() + whole[12:], "llm.c's Llama format"),
        (lambda whole: whole[:-2] + b"\x40\0", "token id 64, beyond vocab_size 64"),
    ],
)
def test_bad_shards_are_refused_before_anything_is_written(refusal, tmp_path, name, damage, words):
    settings = toy.tiny_run(tmp_path)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    line = refusal(*toy.flags(settings))
    assert words in line and name in line
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"steps": 13}, "too little for 13; pass --steps 12, or --repeat_data true"),
        ({"batch_tokens": 512, "repeat_data": True}, "lower batch_tokens"),
        ({"val_tokens": 200}, "pass --val_tokens 192"),
        ({"train_files": "absent/*.bin"}, "matches no file"),
        ({"val_files": fineweb.VAL_FILES}, "run: python -m speedrun.data.fineweb 0"),
        ({"train_files": "my data/fineweb_train_*.bin"}, "speedrun.data.fineweb 1 --out_dir 'my data'"),
    ],
)
def test_too_little_data(refusal, tmp_path, monkeypatch, changes, words):
    monkeypatch.chdir(tmp_path)
    assert words in refusal(*toy.flags(toy.tiny_run(tmp_path, **changes)))


def test_a_bare_run_names_the_download(refusal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert refusal().endswith("run: python -m speedrun.data.fineweb 18")
