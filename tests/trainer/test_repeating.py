"""With `deterministic`, a run repeats to the bit: after a stop, and whatever it keeps for backward."""

import pytest
import torch

import train_gpt
from speedrun import ranks

import toy

OTHER_WAYS = {
    "again": {},
    "dense": {"ffn_cache": "dense"},
    "misses": {"arena_density": 0.1, "sign_packing": True},
    "recomputing": {"ffn_cache": "checkpoint", "attention_cache": "recompute", "replay": False},
}


@pytest.mark.usefixtures("needs_fp8")
@pytest.mark.parametrize(
    ("name", "fp8"),
    [
        ("cpu", False),
        pytest.param("cuda:0", False, marks=pytest.mark.gpu),
        pytest.param("cuda:0", True, marks=pytest.mark.gpu),
    ],
)
def test_the_weights_are_identical(name, fp8, tmp_path, monkeypatch):
    device = torch.device(name)
    first = toy.repeating_run(tmp_path, device) | {"fp8": fp8}
    toy.train_here(first, device)
    for way, changes in OTHER_WAYS.items():
        other = first | changes | {"out_dir": f"{tmp_path}/{way}"}
        toy.train_here(other, device)
        toy.assert_identical(other, first)

    stopped = first | {"out_dir": f"{tmp_path}/stopped"}
    with monkeypatch.context() as patch, ranks.joined(device):
        patch.setattr(train_gpt, "update", toy.signalling(train_gpt.update, at_call=2))
        assert train_gpt.train(train_gpt.Settings(**stopped), device) != 0
    assert len(toy.losses(stopped, "train_loss")) < first["steps"]
    toy.train_here(stopped | {"resume": True}, device)
    toy.assert_identical(stopped, first)
