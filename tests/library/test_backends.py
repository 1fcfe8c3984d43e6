"""The choice of kernels on a Hopper GPU that is not there."""

import warnings

import pytest
import torch
import triton
from torch._subclasses import FakeTensorMode

from bitsparse.kernels import choice


@pytest.fixture
def path(monkeypatch):
    def choose(version, override="", card=(9, 0)):
        monkeypatch.setattr(triton, "__version__", version)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: card)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "this card")
        monkeypatch.setenv("BITSPARSE_KERNELS", override)
        return choice.kernel_path(4096, 768, 3072, torch.bfloat16, "cuda")

    choice._admits_hopper.cache_clear()
    with warnings.catch_warnings(action="error"):
        yield choose
    choice._admits_hopper.cache_clear()


@pytest.mark.parametrize("version", ["3.6.0", "3.7.1", "3.8.0+git1", "3.9.0"])
def test_a_tested_triton_gets_the_hopper_kernels(path, version):
    assert path(version) == "hopper-fused"
    assert path(version, "portable") == "portable-tiles"


def test_another_triton_gets_one_warning_with_the_cure(path):
    with pytest.warns(RuntimeWarning, match="Triton 3.10.0. Install a torch that brings Triton 3.6 to 3.9, or set"):
        assert path("3.10.0") == "portable-tiles"
    assert path("3.10.0") == "portable-tiles"
    assert path("3.10.0", "hopper") == "hopper-fused"


def test_our_attention_keeps_pace_only_on_hopper_and_in_short_rows(path):
    def keeps_pace(positions, width):
        with FakeTensorMode():
            return choice.attention_keeps_pace(torch.empty(2, 6, positions, width, device="cuda:0"))

    path("3.6.0")
    assert keeps_pace(4096, 128) and keeps_pace(1, 64)
    assert not keeps_pace(4097, 128) and not keeps_pace(1024, 32)
    path("3.6.0", "portable")
    assert not keeps_pace(1024, 128)


def test_a_choice_that_cannot_be_met_is_refused(path):
    assert path("3.6.0", card=(8, 0)) == "portable-tiles"
    with pytest.raises(ValueError, match="no Hopper GPU"):
        path("3.6.0", "hopper", (8, 0))
    with pytest.raises(ValueError, match="auto, hopper or portable"):
        path("3.6.0", "fast")
