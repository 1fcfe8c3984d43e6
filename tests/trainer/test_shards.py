"""Reading shards, and the refusals about them."""

import hashlib
import lzma
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from data import cached_fineweb10B
from speedrun.data import batches, fineweb
from speedrun.data.hub import download
from speedrun.errors import Refusal
from speedrun.shards import find_shards, open_shard, write_shard

import toy

FINEWEB = "/datasets/kjj0/fineweb10B-gpt2/resolve/main/"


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
        ({"val_files": fineweb.VAL_FILES}, "run: python data/cached_fineweb10B.py 0"),
        ({"train_files": "my data/fineweb_train_*.bin"}, "cached_fineweb10B.py 1 --out_dir 'my data'"),
    ],
)
def test_too_little_data(refusal, tmp_path, monkeypatch, changes, words):
    monkeypatch.chdir(tmp_path)
    assert words in refusal(*toy.flags(toy.tiny_run(tmp_path, **changes)))


def test_a_bare_run_names_the_download(refusal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert refusal().endswith("run: python data/cached_fineweb10B.py 18")


def test_downloading(hub, tmp_path):
    names = ["fineweb_val_000000.bin", "fineweb_train_000001.bin", "fineweb_train_000002.bin"]
    for seed, name in enumerate(names):
        toy.write_tokens(tmp_path / "made", 5000, seed, 64)
        hub.files[FINEWEB + name] = (tmp_path / "made").read_bytes()
    folder = tmp_path / "data" / "fineweb10B"

    def fetch(count):
        return toy.start(sys.executable, toy.ROOT / "data" / "cached_fineweb10B.py", count, env=hub.env, cwd=tmp_path)

    hub.stalled.add(FINEWEB + names[2])
    process = fetch(2)
    toy.wait_for(lambda: names[2] in hub.downloads, process)
    process.kill()
    assert "fetching data/fineweb10B/fineweb_train_000001.bin (2 of 3)" in toy.finish(process).stdout
    assert not (folder / names[2]).exists()

    hub.stalled.clear()
    hub.downloads.clear()
    (folder / names[0]).write_bytes(hub.files[FINEWEB + names[0]][:2000])
    result = toy.finish(fetch(3))  # the stand-in has no third shard
    assert hub.downloads == [names[0], names[2]]
    assert all((folder / name).read_bytes() == hub.files[FINEWEB + name] for name in names)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith("error: cannot download fineweb_train_000003.bin")

    hub.downloads.clear()
    fineweb.fetch_needed("mine/*.bin", "mine/*.bin", 3350, 524288)
    fineweb.fetch_needed(f"{tmp_path}/new/fineweb_train_*.bin", f"{tmp_path}/new/fineweb_val_*.bin", 191, 524288)
    assert hub.downloads == names and open_shard(tmp_path / "new" / names[2]).tokens == 5000


@pytest.fixture
def faulty_hub(hub, tmp_path, monkeypatch):
    """Its `fault` is a method and a status to answer it with, "drop" or "flip". The client's pauses are skipped."""
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    toy.write_tokens(tmp_path / "made", 5000, 0, 64)
    hub.files[FINEWEB + "fineweb_val_000000.bin"] = (tmp_path / "made").read_bytes()

    class Faulty(hub.RequestHandlerClass):
        def answer(self):
            content, fault = hub.files.get(self.path, b""), hub.fault[1] if self.command == hub.fault[0] else None
            self.send_response(fault if isinstance(fault, int) else 200 if content else 404)
            content = b"refused" if isinstance(fault, int) else content
            self.send_header("X-Repo-Commit", "1" * 40)
            large, small = hashlib.sha256(content), hashlib.sha1(b"blob %d\0" % len(content) + content)
            self.send_header("ETag", f'"{(large if self.path.endswith(".bin") else small).hexdigest()}"')
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write({"drop": content[:-20], "flip": content[:-1] + b"!"}.get(fault, content))

        do_HEAD = do_GET = answer

    hub.RequestHandlerClass = Faulty
    return hub


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        *(((method, 403), "answered 403; check HF_TOKEN") for method in ("HEAD", "GET")),
        *(((method, 429), "answered 429; wait a few minutes") for method in ("HEAD", "GET")),
        *(((method, 500), "answered 500; wait") for method in ("HEAD", "GET")),
        (("GET", "drop"), "check the connection"),
        (("GET", "flip"), "does not match the hub's hash"),
    ],
)
def test_a_failed_download_is_one_line_and_leaves_nothing(faulty_hub, tmp_path, monkeypatch, caplog, fault, words):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("sys.argv", ["cached_fineweb10B.py", "0", "--out_dir=~/new"])
    faulty_hub.fault = fault
    with pytest.raises(SystemExit, match=f"^error: cannot download fineweb_val_000000.bin.*{words}.*again$"):
        cached_fineweb10B.main()
    with pytest.raises(Refusal, match=words):
        download("openai-community/gpt2", "merges.txt")
    assert not list((tmp_path / "new").iterdir()) and not caplog.records

    faulty_hub.fault = (None, None)
    cached_fineweb10B.main()
    assert (tmp_path / "new" / "fineweb_val_000000.bin").read_bytes() == (tmp_path / "made").read_bytes()
    assert Path(download("openai-community/gpt2", "merges.txt")).read_bytes().endswith(b"\n")


def test_a_failed_xet_transfer_is_one_line(hub, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("Data processing error: CAS service error")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail)
    with pytest.raises(Refusal, match="CAS service error; check the connection"):
        fineweb.fetch(0, tmp_path)
