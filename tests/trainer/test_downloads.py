"""Downloads, from a stand-in hub on loopback."""

import hashlib
import shlex
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from data import cached_fineweb10B
from speedrun.data import fineweb
from speedrun.data.hub import download
from speedrun.errors import Refusal
from speedrun.shards import open_shard

import toy

FINEWEB = "/datasets/kjj0/fineweb10B-gpt2/resolve/main/"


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

    hub.files[FINEWEB + "fineweb_val_000000.bin"] = b"a shard"
    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail)
    with pytest.raises(Refusal, match="CAS service error; check the connection"):
        fineweb.fetch(0, tmp_path)


@pytest.mark.parametrize("failing", ["request 1", "request 2", "all after the transfer"])
def test_a_passing_error_costs_no_shard_and_no_second_transfer(hub, tmp_path, monkeypatch, failing):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    name = "fineweb_val_000000.bin"
    toy.write_tokens(tmp_path / "made", 5000, 0, 64)
    hub.files[FINEWEB + name] = (tmp_path / "made").read_bytes()
    requests = []

    class Flaky(hub.RequestHandlerClass):
        def parse_request(self):
            parsed = super().parse_request()
            if not parsed or self.path not in hub.files:
                return parsed
            down = failing == "all after the transfer" and "GET" in requests
            if down or failing == f"request {len(requests) + 1}":
                requests.append("refused")
                self.send_error(503)
                return False
            requests.append(self.command)
            return True

    hub.RequestHandlerClass = Flaky
    fineweb.fetch(0, tmp_path / "new")
    assert (tmp_path / "new" / name).read_bytes() == hub.files[FINEWEB + name]
    assert requests.count("GET") == 1
    assert requests.count("refused") == failing.startswith("request")


def test_a_refused_transfer_keeps_the_shards_before_it(faulty_hub, tmp_path):
    faulty_hub.files[FINEWEB + "fineweb_train_000001.bin"] = (tmp_path / "made").read_bytes()
    faulty_hub.fault = (None, None)
    fineweb.fetch(0, tmp_path / "new")
    faulty_hub.fault = ("GET", 503)
    with pytest.raises(Refusal, match="cannot download fineweb_train_000001.bin.*answered 503"):
        fineweb.fetch(1, tmp_path / "new")
    assert [open_shard(path).tokens for path in (tmp_path / "new").iterdir()] == [5000]


def test_the_command_that_messages_name_runs_without_the_clone(hub, tmp_path):
    toy.write_tokens(tmp_path / "made", 5000, 0, 64)
    hub.files[FINEWEB + "fineweb_val_000000.bin"] = (tmp_path / "made").read_bytes()
    (tmp_path / "speedrun").symlink_to(toy.ROOT / "speedrun")  # an install has this, and no data/
    python, *words = shlex.split(fineweb.fetch_command("my data/fineweb_val_*.bin", 0))
    result = toy.finish(toy.start(sys.executable, *words, env=hub.env, cwd=tmp_path))
    assert (python, result.returncode) == ("python", 0), result.stderr
    assert open_shard(tmp_path / "my data" / "fineweb_val_000000.bin").tokens == 5000


@pytest.mark.parametrize(
    ("name", "too_old", "oldest"), [("tiktoken", "0.11.0", "0.12.0"), ("huggingface_hub", "1.1.7", "1.2.0")]
)
def test_versions_that_cannot_load_what_is_downloaded_are_not_admitted(name, too_old, oldest):
    project = tomllib.loads((toy.ROOT / "pyproject.toml").read_text())["project"]
    requirements = map(Requirement, project["optional-dependencies"]["train"])
    (admitted,) = (requirement.specifier for requirement in requirements if requirement.name == name)
    assert too_old not in admitted and oldest in admitted
