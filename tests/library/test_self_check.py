"""python -m bitsparse, and the wheel."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import bitsparse
from bitsparse import __main__ as self_check
from bitsparse import reference
from bitsparse.storage.format import MISS

ROOT = Path(__file__).parents[2]
COMPILING = """
import torch, bitsparse
from torch import nn
model = bitsparse.compile(nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64)), inductor=False)
x = torch.randn(64, 64)
model(x).sum().backward()
assert bitsparse.report(model)["MLP"].count == 1 and bitsparse.verify(model, x)
print(bitsparse.__file__)
"""


@pytest.fixture
def on_a_cpu(monkeypatch):
    monkeypatch.setattr("sys.argv", ["bitsparse"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def test_the_wheel_passes_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    for package in ("bitsparse", "speedrun"):
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "train_gpt.py"):
        shutil.copy(ROOT / name, source)
    build = "import setuptools.build_meta as backend; backend.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True)
    with zipfile.ZipFile(tmp_path / f"bitsparse-{bitsparse.__version__}-py3-none-any.whl") as wheel:
        assert {str(path.relative_to(ROOT)) for path in ROOT.glob("bitsparse/**/*.py")} <= set(wheel.namelist())
        wheel.extractall(tmp_path / "site")

    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    result = subprocess.run([sys.executable, "-m", "bitsparse"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"BitSparse {bitsparse.__version__}," in result.stdout and f"torch {torch.__version__}" in result.stdout
    kept = dict(re.findall(r"(dense|checkpointing|BitSparse) +[\d.]+ +[\d.]+ +([\d.]+)\n", result.stdout))
    assert float(kept["dense"]) > 3 * float(kept["BitSparse"]) > float(kept["checkpointing"]) == 0

    result = subprocess.run([sys.executable, "-c", COMPILING], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert str(tmp_path / "site") in result.stdout


@pytest.mark.parametrize(
    ("function", "spoil", "words"),
    [
        ("unpack", lambda matrix, *_: matrix[0].zero_(), "other bits came back"),
        ("activate_and_pack", lambda z, *_: z[-1].fill_(torch.nan), "with room, the output is off by nan"),
        ("unpack_and_differentiate", lambda hidden, *_: hidden.grad[-1].zero_(), "with room, the gradient of x is off"),
        (
            "recompute_and_differentiate",
            lambda hidden, tiles, _: (tiles.prefix == MISS).any() and hidden.activation.mul_(1.01),
            "with misses, the gradient of w_down is off",
        ),
    ],
)
def test_a_wrong_kernel_is_found(on_a_cpu, monkeypatch, capsys, function, spoil, words):
    right = getattr(reference, function)
    monkeypatch.setattr(reference, function, lambda *arguments: (right(*arguments), spoil(*arguments)))
    with pytest.raises(SystemExit, match="^error: . of 4 checks are wrong"):
        self_check.main()
    assert words in capsys.readouterr().out


def test_a_gpu_that_torch_cannot_use_is_not_taken_for_none(on_a_cpu, monkeypatch, tmp_path):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(SystemExit, match="^error: .*run: .*pip install torch=="):
        self_check.main()
