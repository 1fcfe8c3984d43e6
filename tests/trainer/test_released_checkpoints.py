"""A checkpoint of release 3f8272e opens whole. test_resume.py has one of 51cb47b."""

import lzma
from pathlib import Path

import pytest
import torch

import sample
import train_gpt
from speedrun import ranks
from speedrun.state import checkpoints
from speedrun.state.optimizer_state import OptimizerState

import toy

# That release wrote it at step 2 of toy.tiny_run, with only 8 live channels so that it is small. Never remake it.
FIXTURE = Path(__file__).parent / "checkpoint_3f8272e.pt.xz"
ITS_NEXT_LOSSES = [4.11142, 4.15111, 3.95024, 4.13001]


@pytest.fixture
def checkpoint(tmp_path):
    (tmp_path / "run").mkdir()
    path = tmp_path / "run" / "checkpoint_000002.pt"
    path.write_bytes(lzma.decompress(FIXTURE.read_bytes()))
    return path


def test_it_goes_on_as_that_release_did(checkpoint, tmp_path, capsys):
    settings = toy.tiny_run(tmp_path, resume=True)
    toy.train_here(settings)
    assert "warning" not in capsys.readouterr().out
    assert toy.losses(settings, "train_loss") == pytest.approx(ITS_NEXT_LOSSES, abs=0.003)
    assert checkpoints.newest(checkpoint.parent)[0]["format"] == checkpoints.FORMAT


def test_its_weights_and_every_moment_arrive_unchanged(checkpoint):
    saved = checkpoints.load(checkpoint)
    assert saved["format"] == 1 and saved.keys() >= {"source", "optimizer_rest"}
    model, settings = sample.load_model(str(checkpoint))
    torch.testing.assert_close(model.cpu().state_dict(), saved["model"], rtol=0, atol=0)
    with ranks.joined(toy.CPU):
        state = OptimizerState(model, train_gpt.build_optimizers(model, settings))
        assert state.load(saved) == []
        torch.testing.assert_close(state.collect()["optimizer"], saved["optimizer"], rtol=0, atol=0)
