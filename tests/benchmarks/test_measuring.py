"""What the experiments share: the record, the timer, the memory measures and the compiling workers."""

import json
import os
import weakref
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch._inductor.utils import fresh_cache

from benchmarks import compiling, footprint, plot, step, timer
from benchmarks.record import Record
from speedrun.errors import Refusal

CPU = torch.device("cpu")


@dataclass
class Settings:
    out_dir: str


def draw(results):
    return plot.panels(results, "title", 1)[0]


def record_in(folder, name="toy"):
    return Record(name, Settings(str(folder)), draw, ["--rows", "[1, 2]"])


def test_a_record_replaces_the_old_one_at_its_first_row_and_leaves_other_files(tmp_path, monkeypatch):
    monkeypatch.setenv("BITSPARSE_COMMIT", "abc123")
    (tmp_path / "notes.txt").write_text("mine")
    with record_in(tmp_path, "old") as record:
        record.claim("run.log")
        record.add({"arm": "old"})
        record.write("run.log", b"text")
    with pytest.raises(KeyError), record_in(tmp_path):
        raise KeyError
    assert plot.read_results(tmp_path)["rows"] == [{"arm": "old"}] and (tmp_path / "run.log").exists()

    with pytest.raises(KeyError), record_in(tmp_path) as record:
        record.amend(record.add({"arm": "new"}), {"ms": 2.0})
        assert plot.read_results(tmp_path)["rows"] == [{"arm": "new", "ms": 2.0}]
        raise KeyError
    results = plot.read_results(tmp_path)
    assert (results["complete"], results["commit"]) == (False, "abc123")
    assert results["command"] == "python -m benchmarks.toy --rows '[1, 2]'"
    assert sorted(os.listdir(tmp_path)) == ["log.txt", "notes.txt", "results.json", "toy.png"]


@pytest.mark.parametrize("name", ["log.txt", "results.json", "toy.png"])
def test_a_file_that_is_no_record_is_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text("[1]")
    with pytest.raises(Refusal, match=name):
        record_in(tmp_path)
    assert (tmp_path / name).read_text() == "[1]"


def test_an_error_in_one_arm_spares_the_others_and_fails_the_command(tmp_path):
    with pytest.raises(Refusal, match="1 measurement"), record_in(tmp_path) as record:
        record.add({"arm": "broken"} | record.attempt(lambda: 1 / 0))
        record.add({"arm": "fine"} | record.attempt(lambda: {"ms": 1}))
    results = plot.read_results(tmp_path)
    assert results["rows"] == [{"arm": "broken", "error": "ZeroDivisionError"}, {"arm": "fine", "ms": 1}]
    assert not results["complete"]


def test_a_figure_is_redrawn_from_results_alone(tmp_path):
    rows = [{"arm": "original", "kind": "pass", "out_of_memory": True}, {"arm": "bitsparse", "kind": "pass", "ms": 1}]
    rows[1]["mib_per_token"] = 0.5
    results = {"experiment": "step", "gpu": "a", "torch": "b", "complete": False, "files": [], "rows": rows}
    results["settings"] = {"arms": ["original", "bitsparse"], "rows": 4, "seq_len": 8}
    (tmp_path / "results.json").write_text(json.dumps(results))
    plot.main([str(tmp_path)])
    assert (tmp_path / "step.png").read_bytes().startswith(b"\x89PNG")
    axes = step.draw(results).axes[0]
    assert [(label.get_text(), label.xy) for label in axes.texts] == [("BitSparse", (0.5, 1))]
    assert axes.get_legend_handles_labels()[1] == ["original: out of memory"]


def test_arms_take_turns_and_warm_up_is_dropped(monkeypatch):
    calls, times = [], iter([100, 100, 1, 1, 2, 2, 9, 9])
    monkeypatch.setattr(timer, "time_ms", lambda run, *_: run() or next(times))
    found = timer.in_turns({arm: partial(calls.append, arm) for arm in "ab"}, CPU, 3, before=calls.append)
    assert [sorted(calls[at : at + 4]) for at in range(0, 16, 4)] == [list("aabb")] * 4
    assert found == {arm: {"ms": 2, "ms_min": 1, "ms_max": 9} for arm in "ab"}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_peak_is_what_a_run_has_at_once_plus_what_it_holds(device):
    def mib(count):
        return torch.empty(count * 2**20, dtype=torch.uint8, device=device)

    held, _unrelated = mib(2), mib(16)
    assert footprint.peak_mib(lambda: [len(mib(size)) for size in (12, 20, 14)], held.device, [held, None]) == 22


def test_running_out_of_memory_frees_what_the_attempt_held():
    alive = []

    def attempt():
        cycle = [torch.ones(4)]
        cycle.append(cycle)
        alive.append(weakref.ref(cycle[0]))
        raise torch.OutOfMemoryError

    assert footprint.unless_out_of_memory(attempt) is None and alive[0]() is None
    with pytest.raises(RuntimeError, match="size"):
        footprint.unless_out_of_memory(lambda: torch.ones(2) + torch.ones(3))


@pytest.mark.gpu
def test_tuning_in_place_tries_each_kernel_on_the_very_tensor():
    def counted(size):
        x = torch.zeros(size, device="cuda")
        compiling.static(lambda x: x.add_(1))(x)
        return x[0].item()

    with fresh_cache():
        assert counted(2**20) == 1
        with compiling.tuning_in_place():
            assert counted(2**21) > 1


def test_workers_run_jobs_elsewhere_and_a_failed_one_is_left_out(capsys):
    with compiling.started({"pid": os.getpid, "broken": partial(int, "x")}, workers=1) as futures:
        found = compiling.results(futures)
    assert list(found) == ["pid"] and found["pid"] != os.getpid()
    assert "the worker for broken failed: ValueError" in capsys.readouterr().err
