"""The experiments that run another project's script, on a stand-in for it, and the parts that they are made of."""

import difflib
import hashlib
import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from toy_experiments import SIZES, by_arm, measure, shards

from benchmarks import compile as compile_experiment
from benchmarks import drop_in, gpt, pacing, processes, train, upstream
from benchmarks.lone_rank import Collectives
from benchmarks.pacing import Span
from benchmarks.record import Record
from speedrun import ranks
from speedrun.errors import Refusal

CPU = torch.device("cpu")
STAND_IN = Path(__file__).with_name("stand_in_script.py")


@pytest.fixture
def clone(tmp_path):
    script = tmp_path / "clone" / upstream.SCRIPT
    script.parent.mkdir(parents=True)
    shutil.copy(STAND_IN, script)
    return str(tmp_path / "clone")


@pytest.fixture
def toy(tmp_path, clone):
    """Flags for a tiny model, whose weights_file is there already and has a head that is not zero."""
    flags = SIZES | shards(tmp_path)
    weights = gpt.load_weights(gpt.Settings(**flags), "", CPU)
    weights["proj.weight"].normal_(std=0.05)
    torch.save(weights, tmp_path / "weights.pt")
    return flags | {"clone": clone, "weights_file": str(tmp_path / "weights.pt"), "compile": False, "rows": 2}


def test_train_times_both_loops_as_one_rank_of_eight_on_weights_that_it_keeps(toy, tmp_path):
    relative = os.path.relpath(tmp_path / "new" / "weights.pt")  # as the default is
    flags = toy | {"weights_file": relative, "train_steps": 1, "train_rows": 2}
    results = measure(train, tmp_path / "train", **flags, arms=["original", "default"], turn_steps=2, repeats=2)
    original, default = (by_arm(results)[arm] for arm in ("original", "default"))
    assert default["ratio"] == pytest.approx(default["ms"] / original["ms"]) and len(default["ms_by_turn"]) == 2
    assert (original["collectives"], original["collective_bytes"]) == (3, 4 * (2 * 64 * 128 + 64))
    weights = torch.load(flags["weights_file"])
    assert default["all_reduce_bytes"] >= sum(each.nbytes for each in weights.values())
    assert default["all_gather_calls"] > 0 and default["host_collectives"] > original["host_collectives"] == 0
    assert default["peak_mib"] > 0 and default["host_ms"] > 0
    assert results["script_sha256"] == hashlib.sha256(STAND_IN.read_bytes()).hexdigest()
    assert not any(b"first_rows" in file.read_bytes() for file in (tmp_path / "train").iterdir())


def test_compile_runs_the_scripts_class_on_the_trained_weights(toy, tmp_path):
    results = measure(compile_experiment, tmp_path / "compile", **toy, arms=["torch", "bitsparse"], repeats=1)
    theirs, ours = (by_arm(results, case="speedrun")[arm] for arm in ("torch", "bitsparse"))
    assert ours["ratio"] == pytest.approx(ours["ms"] / theirs["ms"])
    assert ours["peak_ratio"] == pytest.approx(ours["peak_mib"] / theirs["peak_mib"])
    assert "pieces" in ours and "pieces" not in theirs
    weights = torch.load(toy["weights_file"])
    inputs, targets = gpt.text(gpt.Settings(vocab_size=64, val_files=toy["val_files"]), 32, CPU)
    logits = weights["embed.weight"].float()[inputs] @ weights["proj.weight"].T
    loss = torch.nn.functional.cross_entropy(logits, targets).item()
    assert [theirs["loss"], ours["loss"]] == pytest.approx([loss, loss], rel=1e-4)


def test_drop_in_trains_both_scripts_from_one_seed(clone, tmp_path):
    flags = shards(tmp_path) | {"clone": clone, "steps": 3, "batch_tokens": 64, "val_tokens": 64}
    rows = by_arm(measure(drop_in, tmp_path / "drop_in", **flags))
    first, last = rows["bitsparse"]["curve"]
    assert (first["step"], last["step"]) == (0, 3) and first["val_loss"] > last["val_loss"]
    assert rows["bitsparse"]["gap"] == last["val_loss"] - rows["original"]["val_loss"] == pytest.approx(0, abs=1e-4)


def test_a_script_changes_only_in_the_lines_that_are_named(clone):
    script = upstream.read(clone)
    edited = script.assigning({"mbs": 7}).with_bitsparse()
    changes = [line for line in difflib.ndiff(script.text.splitlines(), edited.text.splitlines()) if line[0] == "+"]
    assert changes == ["+ mbs = 7", "+ import bitsparse", "+ model = bitsparse.compile(model)"]
    with pytest.raises(Refusal, match="assigns seq_len on 0 lines"):
        script.assigning({"seq_len": 7})
    with pytest.raises(Refusal, match="pass --clone"):
        upstream.read("")


def steady(link):
    while True:
        link.reply({"ms": 2.0})


def dying_in_its_second_turn(link):
    link.reply({})
    link.reply({"ms": 1.0})
    os._exit(1)


def test_an_arm_that_dies_keeps_its_row_and_the_others_go_on(tmp_path):
    settings = drop_in.Settings(out_dir=str(tmp_path))
    with (
        pytest.raises(Refusal, match="1 measurement"),
        Record("toy", settings, lambda results: SimpleNamespace(savefig=lambda *_, **__: None), []) as record,
        processes.Arms(record, timeout=120) as arms,
    ):
        arms.start("steady", steady)
        arms.start("dying", dying_in_its_second_turn)
        arms.ask_each()
        arms.time_in_turns(3, "steady")
    rows = by_arm(record.results)
    assert rows["steady"]["ms_by_turn"] == [2.0] * 3 and not record.results["complete"]
    assert (rows["dying"]["ratio"], rows["dying"]["error"]) == (0.5, "ArmFailed")


def test_a_lone_rank_fills_what_it_gathers_but_leaves_the_weights_of_others():
    collectives = Collectives(8, CPU)
    matrices = [torch.nn.Parameter(torch.full((2,), float(rank)), requires_grad=False) for rank in range(8)]
    with ranks.joined(CPU), collectives.pretending():
        assert ranks.gather_stack(torch.ones(1, 3), 8).equal(torch.ones(8, 3))
        assert ranks.gather([1, 2], CPU).sum(0).tolist() == [8, 16]
        dist.all_gather(matrices, matrices[0])
        dist.all_reduce(torch.ones(5), async_op=True).wait()
    assert [matrix[0].item() for matrix in matrices] == list(range(8)) and ranks.count() == 1
    assert collectives.calls == {"all_gather": 2, "all_reduce": 1, "host": 1}
    assert collectives.nbytes == {"all_gather": 96 + 64, "all_reduce": 20, "host": 128}


def test_the_hosts_clock_leaves_out_its_waits(monkeypatch):
    now = SimpleNamespace(seconds=0)
    monkeypatch.setattr(time, "perf_counter", lambda: now.seconds)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: setattr(now, "seconds", now.seconds + 5))
    clock = pacing.HostClock()
    with clock.watching_waits():
        now.seconds += 1
        torch.cuda.synchronize()
        assert torch.ones(()).item() == 1
    assert (now.seconds, clock.read_ms()) == (6, 1000)


def test_the_gpu_is_idle_between_the_marks_while_no_stream_works():
    work = [(0, 5, "a"), (5, 10, "spin_kernel"), (8, 20, "b"), (12, 15, "c"), (30, 45, "d"), (40, 41, "spin_kernel")]
    spans = [Span(start * 10**6, end * 10**6, name) for start, end, name in work]
    assert pacing.busy_and_idle_ms(reversed(spans)) == (20, 10)
