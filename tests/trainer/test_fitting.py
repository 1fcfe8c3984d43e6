"""The trainer chooses a microbatch that fits, and keeps to one that the user names."""

import pytest
import torch

from speedrun.hardware import fitting
from train_gpt import Settings

import toy


def order(world_size=1, **settings):
    found = fitting.choices(Settings(**settings), world_size)
    return [(each.settings.microbatch_seqs, each.settings.attention_cache, each.head_chunk) for each in found]


def test_the_head_shrinks_first_then_the_microbatch_and_recomputing_comes_before_small_ones():
    assert order()[:4] == [(64, "keep", 8192), (64, "keep", 4096), (64, "keep", 2048), (32, "keep", 8192)]
    pairs = list(dict.fromkeys(choice[:2] for choice in order()))
    assert pairs[2:8] == [
        (16, "keep"),
        (64, "recompute"),
        (32, "recompute"),
        (16, "recompute"),
        (8, "keep"),
        (8, "recompute"),
    ]
    assert order()[-1] == (1, "recompute", 1024) and order(world_size=128)[0] == (4, "keep", 4096)
    assert order(lean=False, replay=False) == [(rows, "keep", 8192) for rows in (64, 32, 16, 8, 4, 2, 1)]


def test_a_microbatch_that_the_user_names_is_the_only_choice():
    assert {choice[:2] for choice in order(microbatch_seqs=24)} == {(16, "keep")}


def test_replay_is_given_up_before_a_named_microbatch_is_refused_or_a_model_without_lean_gets_a_smaller_one():
    named, plain = (list(fitting.choices(Settings(**each), 1)) for each in ({"microbatch_seqs": 16}, {"lean": False}))
    assert [each.settings.replay for each in named] == [True] * 3 + [False] * 3
    assert [(each.settings.microbatch_seqs, each.settings.replay) for each in plain[2:5]] == [
        (32, True),
        (32, False),
        (16, True),
    ]


def test_the_first_choice_that_fits_is_taken_and_a_hopeless_one_is_not_tried():
    candidates, tried = list(fitting.choices(Settings(), 1)), []

    def trial(choice, with_margin):
        tried.append((choice, with_margin))
        if choice.settings.microbatch_seqs > most_rows:
            raise torch.OutOfMemoryError
        return 7

    most_rows, room = 16, fitting.least_bytes(candidates[3])  # 32 rows
    assert fitting.first_fit(candidates, room, trial) == (candidates[6], 7)
    assert tried == [(choice, True) for choice in candidates[3:7]]
    most_rows = 0
    with pytest.raises(torch.OutOfMemoryError):
        fitting.first_fit(candidates, room, trial)
    assert tried[-1] == (candidates[-1], False)


def test_a_choice_must_fit_on_every_rank_and_other_errors_are_not_taken_for_a_lack_of_memory(monkeypatch):
    candidates, answers = list(fitting.choices(Settings(), 1)), iter([1, 0, 0, 1, 5])  # whether worth a trial, bytes
    with pytest.raises(RuntimeError, match="shape"):
        fitting.first_fit(candidates, 2**40, lambda *_: torch.ones(2).view(3))
    monkeypatch.setattr(fitting.ranks, "gather", lambda mine: torch.tensor([mine, [next(answers)]]))
    assert fitting.first_fit(candidates, 2**40, lambda *_: 7) == (candidates[2], 7)


@pytest.mark.gpu
def test_under_a_cap_a_run_takes_a_smaller_microbatch_and_gives_the_same_loss(tmp_path):
    sizes = {"vocab_size": 4096, "num_layers": 4, "model_dim": 256, "seq_len": 1024, "batch_tokens": 65536}
    settings = toy.tiny_run(tmp_path, **sizes, val_tokens=4096, steps=3, lean=True)
    toy.write_tokens(tmp_path / "train_0.bin", 3 * 65536 + 2, 0, 64)
    toy.write_tokens(tmp_path / "val_0.bin", 4097, 1, 64)
    runs, logs = [settings | {"memory_cap_gb": cap, "out_dir": f"{tmp_path}/{cap}"} for cap in (0, 0.7)], []
    try:
        for run in runs:
            toy.train_here(run, torch.device("cuda", 0))
            logs.append((tmp_path / str(run["memory_cap_gb"]) / "log.txt").read_text())
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert ["\nmicrobatch: 64 rows" in log for log in logs] == [True, False]
    assert toy.losses(runs[1], "train_loss") == pytest.approx(toy.losses(runs[0], "train_loss"), rel=2e-3)
    assert max(row["peak_mib"] for row in toy.rows(runs[1]) if "peak_mib" in row) < 0.7 * 1024
