"""What earlier releases pickled still opens, and their documented names keep their paths.

Each file was written by the code of its commit. `patched_by_0.1.0.pt` is a model that 51cb47b patched. The others hold
a dict: an arena of 4,096 bytes with its stats, a tensor with its packed form, and an estimate. That of 3f8272e also has
the patched model, after three passes, and its report.
"""

import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from patch_support import assert_equal_gradients, fused_calls, gradients

import bitsparse

pytestmark = pytest.mark.filterwarnings("ignore:The BitSparse patch")
HERE = Path(__file__).parent


def load(name):
    return torch.load(HERE / name, weights_only=False)


@pytest.mark.parametrize("release", ["51cb47b", "3f8272e"])
def test_a_patched_model(release):
    model = load("patched_by_0.1.0.pt") if release == "51cb47b" else load(f"saved_by_{release}.pt")["model"]
    x = torch.randn(64, model[0][0].in_features)
    paths = ["fused", "fused" if release == "51cb47b" else "hooks"]  # the first has only an nn.Identity in the way
    assert fused_calls(model, lambda m: m(x).sum()) == paths.count("fused")
    assert [row.path for row in bitsparse.report(model).values()] == paths
    actual = gradients(model, model(x).square().sum())
    assert bitsparse.unpatch(model) == ["0", "1"] and callable(bitsparse.patch)
    assert_equal_gradients(actual, gradients(model, model(x).square().sum()))


@pytest.mark.parametrize("release", ["51cb47b", "3f8272e"])
def test_the_other_public_classes(release):
    saved = load(f"saved_by_{release}.pt")
    assert type(saved["arena"]) is bitsparse.Arena and saved["arena"].nbytes == 4096
    assert type(saved["stats"]) is bitsparse.ArenaStats and saved["stats"] == saved["arena"].stats()
    assert torch.equal(bitsparse.unpack(saved["packed"]), saved["tensor"])
    assert {type(row) for row in saved["estimate"].values()} == {bitsparse.BlockEstimate}
    if release == "3f8272e":
        assert {type(row) for row in saved["report"].values()} == {bitsparse.BlockReport}
    assert callable(bitsparse.estimate)


def test_a_pickle_opens_before_the_library_is_imported():
    program = "import sys, torch; print(torch.load(sys.argv[1], weights_only=False)['arena'])"
    command = [sys.executable, "-c", program, HERE / "saved_by_3f8272e.pt"]
    done = subprocess.run(command, cwd=HERE.parents[1], capture_output=True, text=True)
    assert done.stdout == "Arena(nbytes=4096, device='cpu')\n", done.stderr


def test_documented_paths():
    assert bitsparse.ops.kernel_path(64, 64, 64, torch.float32, "cpu") == "reference"
    assert pkgutil.resolve_name("bitsparse.fp8:dense_fp8_ffn") is bitsparse.fp8.dense_fp8_ffn
