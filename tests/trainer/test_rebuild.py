"""A log gives back its source and its command."""

import hashlib
import json
import lzma
import subprocess
from pathlib import Path

import pytest

import train_gpt
from speedrun import compare, rebuild, snapshot
from speedrun.logs import logfile, provenance

import toy

SOURCE = {"train_gpt.py": "import sys\nprint(sys.argv[1:])", "speedrun/__init__.py": "", "speedrun/a.py": "# é\n\n"}


def start(source=SOURCE, after=0, trains=True, ranks=1, **settings):
    lines = [provenance.listing(source), f"settings: {json.dumps({'steps': 9} | settings)}"]
    lines += [
        f"hardware: {ranks} x CPU (x86_64, 3 of 8 threads), gloo",
        *[f"resuming after step {after}"] * (after > 0),
    ]
    return "\n".join([*lines, *[f"step:{after + 1}/9 train_time:1.0s train_loss:4.0"] * trains, ""])


def tree(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*.py")}


def test_a_run_that_was_resumed_with_changes_gives_the_same_losses_again(tmp_path, monkeypatch, capsys):
    data = tmp_path / "it's $HOME; `here`"
    data.mkdir()
    settings = toy.tiny_run(data, steps=5, save_every=2, keep_checkpoints=9, seed=7)
    toy.train_here(settings)
    for step in (4, 5):
        (data / f"run/checkpoint_{step:06d}.pt").unlink()
    source = snapshot.read(train_gpt.__file__)
    edited = source | {name: f"{source[name]}# an edit\n" for name in ("train_gpt.py", "bitsparse/__init__.py")}
    monkeypatch.setattr(snapshot, "read", lambda _: edited)
    toy.train_here(settings | {"resume": True, "muon_lr": 0.01})
    before = {path: path.stat().st_mtime_ns for path in data.rglob("*")}

    folder = tmp_path / "a $(new) folder"
    rebuild.main([settings["out_dir"], str(folder)])
    assert "resumed with changes after step 2" in capsys.readouterr().out
    assert tree(folder) == edited | {f"until_step_2/{name}": text for name, text in source.items()}
    result = toy.finish(toy.start("bash", folder / "command.sh", cwd=tmp_path))
    assert result.returncode == 0, result.stderr
    assert toy.losses({"out_dir": folder / "run"}) == toy.losses(settings)
    assert [start.source for start in logfile.read_starts(folder / "run/log.txt")] == [source, edited]
    assert {path: path.stat().st_mtime_ns for path in data.rglob("*")} == before
    assert set(tmp_path.iterdir()) == {data, folder}


def test_a_log_of_the_first_release_gives_that_release_and_its_losses(tmp_path, capsys):
    log, folder = tmp_path / "log.txt", tmp_path / "rebuilt"
    text = lzma.decompress(Path(__file__).with_name("log_51cb47b.txt.xz").read_bytes())
    log.write_bytes(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"))  # as saved on Windows
    rebuild.main([str(log), str(folder)])
    assert "warning: train_files train_*.bin matches no file from here" in capsys.readouterr().out
    joined = "".join(text for _, text in sorted(tree(folder).items()))  # the same of that commit's files gives:
    assert hashlib.sha256(joined.encode()).hexdigest().startswith("a67879d6fb2218e0ddfb2b7c2a5f160a")

    toy.tiny_run(tmp_path)
    result = toy.finish(toy.start("bash", folder / "command.sh", cwd=tmp_path))
    assert result.returncode == 0, result.stderr
    (logged,), (again,) = (compare.read_runs([path]) for path in (log, folder / "run"))
    assert again.seed == 3 and again.recipe == logged.recipe
    assert again.val_loss == pytest.approx(logged.val_loss, abs=0.003)  # another CPU rounds otherwise


def test_libraries_that_the_source_needs_and_this_python_lacks_are_named(tmp_path, capsys):
    source = {"train_gpt.py": "import json, mine, absent_a.part\nfrom ideas.new import Soap", "mine.py": "import torch"}
    source["ideas/new.py"] = "from .near import x\ndef later():\n    from absent_b.part import y"
    source["ideas/near.py"] = "not Python ("
    (tmp_path / "log.txt").write_text(start(source))
    rebuild.rebuild(tmp_path, tmp_path / "new")
    assert "warning: the source imports absent_a, absent_b, which this Python lacks" in capsys.readouterr().out

    (tmp_path / "log.txt").write_text(start())
    rebuild.rebuild(tmp_path, tmp_path / "complete")
    assert "lacks" not in capsys.readouterr().out


def test_the_source_holds_the_users_own_modules(tmp_path):
    own = {"train_gpt.py": "import json, wandb, mine\ndef later():\n    from ideas.new import Soap"}
    own |= {"mine.py": "import train_gpt\nfrom plain import helper", "plain/helper.py": "", "ideas/__init__.py": ""}
    own |= {"ideas/new.py": "from . import a\nfrom .b import *", "ideas/a.py": "", "ideas/b.py": ""}
    for name, text in (own | {"unused.py": "", "ideas/unused.py": "", "wandb/run/files/a.py": ""}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    source = snapshot.read(tmp_path / "train_gpt.py")
    assert {name: text for name, text in source.items() if not name.startswith(snapshot.PACKAGES)} == own


def test_settings_stay_text_and_the_run_stays_in_its_folder(tmp_path):
    text = "a b\n'\"$(touch made)` é\\"
    settings = {"note": text, "rate": 1e-5, "out_dir": str(tmp_path / "old"), "resume": True, "wandb": "online"}
    (tmp_path / "log.txt").write_text(start(**settings))
    script = rebuild.rebuild(tmp_path, tmp_path / "new")
    printed = subprocess.check_output([script, "--steps", "3"], cwd=tmp_path, env=toy.environment(), text=True)
    flags = ["--steps=9", f"--note={text}", "--rate=1e-05", "--resume=false", "--wandb=false"]
    assert printed == f"{[*flags, f'--out_dir={tmp_path}/new/run', '--steps', '3']}\n"
    assert tree(tmp_path / "new") == SOURCE and {path.name for path in tmp_path.iterdir()} == {"log.txt", "new"}


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (start(lr=1, seed=1) + start(after=4, lr=1, seed=2, save_every=7), [(0, 1)]),
        (start(lr=1) + start(lr=2), [(0, 2)]),
        (start(lr=1) + start(after=4, lr=2) + start(after=4, lr=3), [(0, 1), (4, 3)]),
        (start(lr=1) + start(after=4, lr=2) + start(after=2, lr=1), [(0, 1)]),
        (start(lr=1) + start(after=4, lr=1, ranks=2), [(0, 1), (4, 1)]),
        (start(lr=1) + start(after=9, lr=2, trains=False), [(0, 1)]),
        (start(lr=1, trains=False) + start(lr=2, trains=False), [(0, 2)]),
        (start(lr=1) + "step:2/9 train_ti" + start(after=1, lr=2), [(0, 1), (1, 2)]),
        (start(lr=1) + start()[:40] + start(after=1, lr=2), [(0, 1), (1, 2)]),
    ],
    ids="unchanged restarted redone undone ranks idle crashed half_line half_listing".split(),
)
def test_only_the_starts_that_led_to_the_last_step_count(tmp_path, log, expected):
    (tmp_path / "log.txt").write_text(log)
    parts = rebuild.parts_of(logfile.read_starts(tmp_path / "log.txt"))
    assert [(part.after_step, part.settings["lr"]) for part in parts] == expected
    assert all(part.source == SOURCE for part in parts)
    command = rebuild.command_of(parts)
    assert "OMP_NUM_THREADS=3" in command and ("--nproc_per_node=2" in command) == ("2 x CPU" in log)


@pytest.mark.parametrize(
    "name", ["../b.py", "{}/b.py", "a/../../b.py", "a\\b.py", "train_gpt.py/b.py", "command.sh/b.py"]
)
def test_a_name_that_is_not_a_plain_path_writes_nothing(tmp_path, name):
    (tmp_path / "log.txt").write_text(start(SOURCE | {name.format(tmp_path): "x"}))
    with pytest.raises(SystemExit, match="not a plain path"):
        rebuild.main([str(tmp_path / "log.txt"), str(tmp_path / "new")])
    assert [path.name for path in tmp_path.iterdir()] == ["log.txt"]


def test_a_folder_in_use_and_a_log_without_source_are_refused(tmp_path):
    log = tmp_path / "log.txt"
    log.write_text(start())
    for name in ("new", "outside"):
        (tmp_path / name).mkdir()
    (tmp_path / "new/speedrun").symlink_to(tmp_path / "outside")
    with pytest.raises(SystemExit, match="is in use"):
        rebuild.main([str(log), str(tmp_path / "new")])
    assert not any((tmp_path / "outside").iterdir())

    short, sources = logfile.without_source(log)
    for text in ("", "step:1/9 val_loss:4.0 train_time:1.0s\n", short):
        log.write_text(text)
        with pytest.raises(SystemExit, match="does not hold this trainer's source"):
            rebuild.main([str(log), str(tmp_path / "other")])
    for name, text in sources.items():
        (tmp_path / name).write_text(text)
    assert tree(rebuild.rebuild(log, tmp_path / "other").parent) == SOURCE
