"""The trainer's choice of allocator settings."""

import os
import sys

import pytest

from speedrun.hardware import memory

import toy

NAMES = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("own", ["backend:cudaMallocAsync", ""])
def test_a_users_settings_stay(name, own, monkeypatch):
    monkeypatch.setattr(os, "environ", {name: own})
    assert memory.configure_allocator() == own
    assert os.environ == {name: own}


@pytest.mark.gpu
def test_a_run_gets_expandable_segments(tmp_path):
    code = (
        "import torch, train_gpt\n"
        "try: train_gpt.main()\n"
        "finally: print({segment['is_expandable'] for segment in torch.cuda.memory_snapshot()})"
    )
    env = {name: value for name, value in os.environ.items() if name not in NAMES}
    result = toy.finish(
        toy.start(sys.executable, "-c", code, *toy.flags(toy.tiny_run(tmp_path)), env=env, cwd=toy.ROOT)
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[-1] == "{True}"
