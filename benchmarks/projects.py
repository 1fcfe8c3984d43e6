"""The unedited models of nanochat and autoresearch, from the user's clones, with causal SDPA for their attention."""

import importlib
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import upstream

Name = Literal["nanochat", "autoresearch"]
Model = Any  # an nn.Module with `config`, `init_weights` and `setup_optimizer`, which returns its mean loss

_MODEL_FILES = {"nanochat": Path("nanochat/gpt.py"), "autoresearch": Path("train.py")}


def read(name: Name, clone: str, file: Path | None = None) -> upstream.Script:
    """By default, the file that holds the model."""
    return upstream.read_file(clone, file or _MODEL_FILES[name], f"{name}_clone", f"karpathy/{name}")


def build(name: Name, clone: str, device: torch.device) -> Model:
    """The project's default model, with initial weights."""
    with device:
        model = _nanochat(clone) if name == "nanochat" else _autoresearch(clone)
    model.init_weights()
    return model


def _nanochat(clone: str) -> Model:
    """It takes SDPA where it cannot import `kernels`, which would fetch FlashAttention-3."""
    sys.path.append(str(read("nanochat", clone).path.parents[1]))
    sys.modules["kernels"] = None  # type: ignore[assignment]
    with mock.patch.dict(os.environ, NANOCHAT_DTYPE="bfloat16"):
        module = importlib.import_module("nanochat.gpt")
    return module.GPT(module.GPTConfig(window_pattern="L"))


def _autoresearch(clone: str) -> Model:
    """Its script would fetch FlashAttention-3 and train at once, so only its definitions are run."""
    data = read("autoresearch", clone, Path("prepare.py")).constants()
    module = read("autoresearch", clone).definitions(without=("kernels", "prepare"))
    attention = SimpleNamespace(flash_attn_func=_causal_attention)
    vars(module).update(MAX_SEQ_LEN=data["MAX_SEQ_LEN"], vocab_size=data["VOCAB_SIZE"], fa3=attention)
    return module.GPT(module.build_model_config(module.DEPTH))


def _causal_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, window_size: object) -> Tensor:
    """Over whole rows, whatever the window. All are [rows, positions, heads, channels]."""
    y = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=causal)
    return y.transpose(1, 2)
